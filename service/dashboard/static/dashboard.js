// What the pages need beyond links, forms and htmx.
import "./charts.js";

const trouble = document.getElementById("trouble");
const on = (name, handle) => document.addEventListener(name, handle);
const polls = (element) => element.getAttribute("hx-trigger")?.startsWith("every");

// A region that refreshes itself must not pull the page from under someone's hands.
let pressing = false;
on("pointerdown", () => (pressing = true));
on("pointerup", () => (pressing = false));
on("pointercancel", () => (pressing = false));

// The second click of a pair may land on the next page, or on a button that has just changed.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.matches("form button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);

on("htmx:beforeRequest", (event) => {
  if (polls(event.target) && document.hidden) event.preventDefault();
});

const FOCUSABLE = "a, button, [tabindex]";
const identity = (element) => element.getAttribute("href") ?? element.ariaLabel ?? element.textContent;
const places = new Map();

on("htmx:beforeSwap", ({ target, detail }) => {
  if (!polls(target)) return;
  const selection = getSelection();
  const typing = target.contains(document.activeElement) && document.activeElement.matches("input");
  if (pressing || typing || (!selection.isCollapsed && target.contains(selection.anchorNode))) detail.shouldSwap = false;
  places.set(target.id, {
    focus: target.contains(document.activeElement) && identity(document.activeElement),
    scrolls: new Map([...target.querySelectorAll(".scroll")].map((box) => [identity(box), box.scrollLeft])),
  });
});

on("htmx:afterSwap", ({ target }) => {
  const place = places.get(target.id);
  for (const element of place ? target.querySelectorAll(FOCUSABLE) : []) {
    element.scrollLeft = place.scrolls.get(identity(element)) ?? 0;
    if (identity(element) === place.focus && !target.contains(document.activeElement)) element.focus({ preventScroll: true });
  }
});

// An answer replaces a field's note, but not the field, where someone may be typing.
on("htmx:afterSwap", () => {
  for (const field of document.querySelectorAll(".field [aria-describedby]")) {
    field.ariaInvalid = field.parentElement.querySelector(".error") ? "true" : null;
  }
});

function report(text) {
  trouble.textContent = text;
  trouble.hidden = !text;
}

on("htmx:sendError", () => report("The server does not answer, so this page may be out of date."));
on("htmx:afterOnLoad", ({ detail: { xhr } }) => {
  if (xhr.status < 400) return report("");
  const page = new DOMParser().parseFromString(xhr.responseText, "text/html");
  const json = xhr.getResponseHeader("Content-Type")?.includes("json");
  report(json ? JSON.parse(xhr.responseText).detail : (page.getElementById("problem")?.textContent ?? xhr.statusText));
});

on("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const code = target.parentElement.querySelector("code");
  if (isSecureContext) await navigator.clipboard.writeText(code.textContent);
  else getSelection().selectAllChildren(code); // plain HTTP has no clipboard
  target.textContent = isSecureContext ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (target.textContent = "Copy"), 2000);
});

on("pointerover", ({ target }) => {
  const thread = target.closest("[data-thread]")?.dataset.thread;
  for (const cell of document.querySelectorAll(".held")) cell.classList.remove("held");
  for (const cell of document.querySelectorAll(`[data-thread="${thread}"]`)) cell.classList.add("held");
});
