// Live updates: polls the URL in data-poll-url, and replaces each data-fragment element whose HTML has changed.

const POLL_TIMEOUT_MS = 30_000;
const serverHtmlById = new Map([...document.querySelectorAll("[data-fragment]")].map(({ id, outerHTML }) => [id, outerHTML]));

function replaceFragment(fragment) {
  if (serverHtmlById.get(fragment.id) === fragment.outerHTML) return;
  serverHtmlById.set(fragment.id, fragment.outerHTML);
  const oldFragment = document.getElementById(fragment.id);
  if (!oldFragment) return document.getElementById("turns").append(fragment);
  const focusedElement = document.activeElement;
  const focusIndex = [...oldFragment.querySelectorAll(focusedElement.tagName)].indexOf(focusedElement);
  // Reuse the old form controls, to preserve their values and cursor positions.
  for (const newElement of fragment.querySelectorAll("[id]")) {
    const oldElement = document.getElementById(newElement.id);
    if (oldElement?.matches("details")) newElement.open = oldElement.open;
    if (oldElement?.matches("input, select, textarea")) newElement.replaceWith(oldElement);
  }
  // An open confirmation keeps its expected_seq. Otherwise it would dismiss an unknown call that appeared after it opened.
  for (const confirmation of fragment.querySelectorAll("details.confirmation[open]")) {
    const oldSeqInput = document.getElementById(confirmation.id).querySelector("[name=expected_seq]");
    confirmation.querySelector("[name=expected_seq]")?.remove();
    if (oldSeqInput) confirmation.querySelector("form").append(oldSeqInput);
  }
  oldFragment.replaceWith(fragment);
  // Never move the focus to another button: the one now at focusIndex may approve a different call.
  const focusTarget = focusedElement.isConnected
    ? focusedElement
    : focusedElement.matches("a, summary") && fragment.querySelectorAll(focusedElement.tagName)[focusIndex];
  if (focusIndex >= 0 && focusTarget) focusTarget.focus({ preventScroll: true });
}

async function updatePage() {
  const { dataset } = document.body;
  const response = await fetch(dataset.pollUrl, { headers: { "x-poll": "1" }, signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  if (response.redirected) return location.assign(location.href.split("#")[0]);
  if (!response.ok) throw new Error(response.statusText);
  if (response.status === 204) return;
  const newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  const isScrolledToBottom = scrollY > 0 && innerHeight + scrollY >= document.documentElement.scrollHeight - 40;
  newDocument.querySelectorAll("[data-fragment]").forEach(replaceFragment);
  if (isScrolledToBottom) document.getElementById("trail-end")?.scrollIntoView();
  dataset.pollUrl = newDocument.body.dataset.pollUrl ?? "";
}

async function pollForUpdates() {
  const connectionWarning = document.getElementById("connection-warning");
  while (document.body.dataset.pollUrl) {
    await new Promise((resolve) => setTimeout(resolve, document.body.dataset.pollSeconds * 1000));
    if (!document.hidden) connectionWarning.hidden = await updatePage().then(() => true, () => false);
  }
}

pollForUpdates();
