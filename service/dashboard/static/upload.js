// The upload form. Its preview always belongs to the files that are chosen now, and only that can be tuned.

const [form, preview, tune] = ["upload", "preview", "tune"].map((id) => document.getElementById(id));
const choosers = [...form.querySelectorAll("[type=file]")];

function withdraw(text, className = "muted") {
  preview.replaceChildren(Object.assign(document.createElement("p"), { textContent: text, className }));
  tune.disabled = true;
}

form.addEventListener("input", ({ target }) => {
  const typed = [...new FormData(form)].filter(([, value]) => value && typeof value === "string");
  history.replaceState(history.state, "", `?${new URLSearchParams(typed)}`); // for Back, and a reload
  if (!choosers.includes(target)) return;
  htmx.trigger(form, "htmx:abort");
  withdraw(form.file.value ? "Reading the file…" : "Choose a file.");
});

// Back gives the form its files again, but not its preview.
addEventListener("pageshow", () => setTimeout(() => htmx.trigger(form, "restored")));

form.addEventListener("htmx:beforeRequest", (event) => {
  if (form.file.value) return;
  event.preventDefault();
  if (event.detail.requestConfig.triggeringEvent?.type === "submit") form.file.focus();
});

form.addEventListener("htmx:responseError", () => withdraw("This was refused, so there is nothing to tune.", "loss"));

// A browser will not send a file that has changed since it was chosen, and reports that as a fault of the network.
form.addEventListener("htmx:sendError", async (event) => {
  event.stopPropagation();
  withdraw("The server does not answer. Press Preview to try again.", "notice loss");
  for (const chooser of choosers.filter((chooser) => chooser.value)) {
    const [file] = chooser.files;
    await file.arrayBuffer().catch(() => {
      chooser.value = ""; // or choosing the same name again would be no change
      withdraw(`${file.name} has changed or moved since you chose it. Choose it again.`, "notice loss");
    });
  }
  preview.scrollIntoView({ block: "nearest" });
});

preview.addEventListener("htmx:afterSwap", () => {
  tune.disabled = !document.getElementById("previewed");
  for (const note of form.querySelectorAll(".field .error")) {
    note.closest("details")?.toggleAttribute("open", true);
    if (!document.activeElement.matches("input, textarea")) note.scrollIntoView({ block: "nearest" });
  }
});
