// Preserves textarea drafts across page loads, and prevents the second click of a double click from deciding another call.

const DOUBLE_CLICK_MS = 700;

function restoreDrafts() {
  for (const field of document.querySelectorAll("textarea[id]")) field.value ||= sessionStorage.getItem(field.id) ?? "";
}

// After a decision, another run's card may load at the same position.
function disableDecisionsBriefly() {
  const buttons = document.querySelectorAll(".decision button:enabled");
  buttons.forEach((button) => (button.disabled = true));
  setTimeout(() => buttons.forEach((button) => (button.disabled = false)), DOUBLE_CLICK_MS);
}

addEventListener("input", ({ target }) => target.matches("textarea[id]") && sessionStorage.setItem(target.id, target.value));
addEventListener("submit", ({ target: form }) => {
  if (form.getAttribute("action") === "/console/logout") sessionStorage.clear();
  for (const field of form.querySelectorAll("textarea[id]")) sessionStorage.removeItem(field.id);
});
restoreDrafts();
disableDecisionsBriefly();
