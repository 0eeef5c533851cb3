// Puts a run's decision, and a link to its report, at the top of its page in Prefect's UI.
// All that it knows of that UI is the page's address, and that the page has a <main>.

import { ask } from "./api.js";

const RUN_PAGE = /\/runs\/flow-run\/([0-9a-f-]{36})/;
const POLL_MILLISECONDS = 3000;

const element = (tag, fields) => Object.assign(document.createElement(tag), fields);
const headline = element("strong");
const reason = element("p");
const details = element("pre");
const note = element("p", { className: "note" });
const words = element("div");
const link = element("a", { textContent: "Open the report" });
const banner = element("aside", { id: "sft-banner", ariaLabel: "Decision" });
words.append(reason, details, note);
banner.append(headline, words, link);
document.head.append(element("link", { rel: "stylesheet", href: "/sft/banner.css" }));

let shown = { run: null, asked: 0 };

async function refresh() {
  const run = location.pathname.match(RUN_PAGE)?.[1];
  if (run !== shown.run) {
    banner.remove();
    shown = { run, asked: 0 };
  }
  if (!run || document.hidden || Date.now() - shown.asked < POLL_MILLISECONDS) return;
  const main = document.querySelector("main");
  if (!main) return;
  shown.asked = Date.now();
  const answer = await ask(run).catch(() => null);
  const found = answer?.ok && (await answer.json());
  if (run !== shown.run) return;
  if (!found?.reason) return banner.remove();

  banner.dataset.outcome = found.outcome;
  // Writing the same text again would undo what the reader has selected.
  for (const [name, part] of Object.entries({ headline, reason, details, note })) {
    if (part.textContent !== found[name]) part.textContent = found[name];
  }
  Object.assign(link, { href: `/sft/report?run=${run}`, hidden: !found.has_report });
  if (!banner.isConnected) main.prepend(banner);
}

// The UI changes its address without loading a page, and sends no event when it does.
setInterval(refresh, 250);
