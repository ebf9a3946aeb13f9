"use strict";
const PAGE = 300;
const [table, filter, state, more, count] = ["jobs", "filter", "status", "more", "count"].map(
  (id) => document.getElementById(id),
);
const rows = JSON.parse(document.getElementById("rows").textContent).map(([number, cells, ...times]) => ({
  id: `job-${number}`,
  cells,
  text: cells.join(" ").toLowerCase(),
  keys: [...cells.slice(0, 2), ...times, ...cells.slice(4)],
}));
let shown = PAGE;

// Only the rows in view are built, which keeps 10,000 jobs quick.
function build(row) {
  const element = Object.assign(document.createElement("tr"), { id: row.id, tabIndex: -1 });
  row.cells.forEach((text, column) => {
    const cell = element.insertCell();
    cell.className = table.tHead.rows[0].cells[column].className;
    const span = Object.assign(document.createElement("span"), { textContent: text });
    if (column === 1) span.className = `badge ${text}`;
    cell.append(span);
  });
  return element;
}

function draw(limit) {
  const words = filter.value.toLowerCase().split(/\s+/);
  const matching = rows.filter(
    (row) => (!state.value || row.keys[1] === state.value) && words.every((word) => row.text.includes(word)),
  );
  shown = Math.min(limit, matching.length);
  table.tBodies[0].replaceChildren(...matching.slice(0, shown).map(build));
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
  const why = document.querySelector(`details[data-jobs~="${id}"]`);
  if (why) {
    why.open = true;
    return why.firstElementChild.focus();
  }
  const row = rows.find((candidate) => candidate.id === id);
  filter.value = row.keys[0];
  state.value = "";
  draw(rows.length);
  document.getElementById(id).focus();
});

filter.addEventListener("input", () => draw(PAGE));
state.addEventListener("change", () => draw(PAGE));
more.addEventListener("click", () => draw(shown + 5 * PAGE));
draw(PAGE);
