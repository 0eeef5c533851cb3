// Shows a run's report. A plain link to the API could not carry the password.

import { ask } from "./api.js";

const run = encodeURIComponent(new URLSearchParams(location.search).get("run"));
const answer = await ask(`${run}/report`);

if (answer.ok) {
  const report = new DOMParser().parseFromString(await answer.text(), "text/html");
  document.documentElement.replaceWith(report.documentElement);
} else if (answer.status === 401) {
  location.replace(`/v2/runs/flow-run/${run}`); // It asks for the password, and links back here.
} else if (answer.status === 404) {
  document.body.textContent = (await answer.json()).detail;
} else {
  document.body.textContent = "The report cannot be read. `sft show RUN` gives its path.";
}
