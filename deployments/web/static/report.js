// Shows a run's report. A plain link to the API could not carry the password.

import { ask } from "./api.js";

const run = encodeURIComponent(new URLSearchParams(location.search).get("run"));
const answer = await ask(`${run}/report`);

/** The file gives the decision as it was made. This adds what the run's banner knows besides. */
async function bringUpToDate(header) {
  const { outcome, headline, note } = await (await ask(run)).json();
  if (!note || outcome === "failed") return;
  const said = Object.assign(document.createElement("p"), { textContent: note });
  said.style.fontWeight = 600;
  header.querySelector("div").append(said);
  if (outcome === "unchanged") return; // Its report is that of the run which made the champion.
  header.querySelector("h1").textContent = headline;
  const refused = outcome === "not-promoted" || outcome === "rolled-back";
  header.className = outcome === "promoted" ? outcome : refused ? "refused" : "neutral";
}

if (answer.ok) {
  const report = new DOMParser().parseFromString(await answer.text(), "text/html");
  await bringUpToDate(report.querySelector("header"));
  document.documentElement.replaceWith(report.documentElement);
} else if (answer.status === 401) {
  location.replace(`/v2/runs/flow-run/${run}`); // It asks for the password, and links back here.
} else if (answer.status === 404) {
  document.body.textContent = (await answer.json()).detail;
} else {
  document.body.textContent = "The report cannot be read. `sft show RUN` gives its path.";
}
