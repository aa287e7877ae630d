
const body = document.querySelector("tbody");
const headings = [...document.querySelectorAll("thead th[data-first]")];
const partsOf = (run) => document.querySelectorAll(`[data-run="${run}"]`);

// Numbers, also those typed as 1e-3, come before words.
function compare(a, b) {
  const [x, y] = [Number(a), Number(b)];
  if (isNaN(x) || isNaN(y)) return isNaN(x) - isNaN(y) || a.localeCompare(b, undefined, { numeric: true });
  return (x > y) - (x < y);
}

for (const heading of headings) {
  heading.querySelector("button").addEventListener("click", () => {
    const order = { ascending: "descending", descending: "ascending" }[heading.ariaSort] ?? heading.dataset.first;
    for (const other of headings) other.ariaSort = other === heading ? order : null;
    const rows = [...body.rows].map((row) => [row.cells[heading.cellIndex].dataset.key, row]);
    rows.sort(([a], [b]) =>
      a === undefined || b === undefined
        ? (a === undefined) - (b === undefined)
        : compare(a, b) * (order === "ascending" ? 1 : -1));
    body.replaceChildren(...rows.map(([, row]) => row));
  });
}

body.addEventListener("change", ({ target }) => {
  for (const part of partsOf(target.closest("tr").dataset.run)) part.classList.toggle("off", !target.checked);
});

for (const kind of ["mouseover", "mouseout"]) {
  document.addEventListener(kind, ({ target }) => {
    const run = target.closest?.("[data-run]")?.dataset.run;
    if (run === undefined) return;
    document.body.classList.toggle("pointing", kind === "mouseover");
    for (const part of partsOf(run)) part.classList.toggle("pointed", kind === "mouseover");
  });
}
