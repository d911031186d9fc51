// n or j selects the next finding and p or k the previous one: in the source, or on the index page in the list.
const targets = [...document.querySelectorAll(document.querySelector(".source") ? ".source .finding" : ".findings a")];
const steps = new Map([["n", 1], ["j", 1], ["p", -1], ["k", -1]]);
addEventListener("keydown", (event) => {
  const step = steps.get(event.key);
  if (!step || !targets.length || event.ctrlKey || event.metaKey || event.altKey) return;
  const current = targets.findIndex((target) => (target.id ? target.matches(":target") : target === document.activeElement));
  const next = targets.at((current < 0 ? Math.min(step, 0) : current + step) % targets.length);
  if (next.id) location.replace("#" + next.id);
  else next.focus();
});
