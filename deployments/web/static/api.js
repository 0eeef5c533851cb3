/** Asks our routes about a run, with the password that Prefect's login left in the browser. */
export function ask(path) {
  const password = localStorage.getItem("prefect-password");
  return fetch(`/api/sft/runs/${path}`, { headers: { Authorization: `Basic ${password}` } });
}
