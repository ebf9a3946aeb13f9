"use strict";
const PAGE = 300;
const [table, filter, state, more, count] = ["jobs", "filter", "status", "more", "count"].map(
  (id) => document.getElementById(id),
);
// Only the rows in view stay in the document, which keeps 10,000 jobs quick.
const rows = Array.from(table.tBodies[0].rows, (element) => ({
  element,
  text: Array.from(element.cells, (cell) => cell.textContent).join(" ").toLowerCase(),
  keys: Array.from(element.cells, (cell) =>
    "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent.trim(),
  ),
}));
let shown = PAGE;

function draw(limit) {
  const words = filter.value.toLowerCase().split(/\s+/);
  const matching = rows.filter(
    (row) => (!state.value || row.keys[1] === state.value) && words.every((word) => row.text.includes(word)),
  );
  shown = Math.min(limit, matching.length);
  table.tBodies[0].replaceChildren(...matching.slice(0, shown).map((row) => row.element));
  count.textContent = `${shown} of ${matching.length} shown`;
  more.hidden = shown === matching.length;
}

const collator = new Intl.Collator("en", { numeric: true });
for (const heading of table.tHead.rows[0].cells) {
  heading.firstElementChild.addEventListener("click", () => {
    const column = heading.cellIndex;
    const numeric = heading.classList.contains("number");
    const was = heading.getAttribute("aria-sort");
    const falling = was ? was === "ascending" : numeric;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", falling ? "descending" : "ascending");
    const compare = numeric ? (a, b) => a - b : collator.compare;
    rows.sort((a, b) => compare(a.keys[column], b.keys[column]) * (falling ? -1 : 1));
    draw(PAGE);
  });
}

// A bar leads to its failure, or else to its row, which may not be in view yet.
document.getElementById("timeline")?.addEventListener("click", (event) => {
  const id = event.target.closest("a")?.hash.slice(1);
  if (!id) return;
  event.preventDefault();
  const why = document.getElementById(id.replace("job", "why"));
  if (why) {
    why.open = true;
    return why.firstElementChild.focus();
  }
  const row = rows.find((candidate) => candidate.element.id === id);
  filter.value = row.keys[0];
  state.value = "";
  draw(rows.length);
  row.element.focus();
});

filter.addEventListener("input", () => draw(PAGE));
state.addEventListener("change", () => draw(PAGE));
more.addEventListener("click", () => draw(shown + 5 * PAGE));
draw(PAGE);
