const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function filter() {
  const words = document.getElementById("search").value.toLowerCase().split(/\s+/);
  const outcomes = all("#filters :checked").map((box) => box.value);
  const wanted = ({ dataset }) =>
    outcomes.includes(dataset.outcome) && words.every((word) => dataset.search.toLowerCase().includes(word));

  for (const job of all("li[data-outcome], tr[data-outcome]")) job.hidden = !wanted(job);
  for (const cell of all("td[data-outcome]")) cell.classList.toggle("filtered", !wanted(cell));
  for (const group of all("#matrix tbody tr, details")) group.hidden = !all("[data-outcome]", group).some(wanted);
  const jobs = all("#jobs tbody tr");
  document.getElementById("shown").value = `${jobs.filter(wanted).length} of ${jobs.length} jobs`;
}

function sort(heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = direction === 1 ? "ascending" : "descending";

  const body = heading.closest("table").tBodies[0];
  const value = ({ cells }) => cells[heading.cellIndex].dataset.value ?? cells[heading.cellIndex].textContent;
  const order = (a, b) => {
    if (!a || !b) return !a - !b; // empty cells go last either way
    return direction * (Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  };
  body.append(...[...body.rows].sort((a, b) => order(value(a), value(b))));
}

document.getElementById("filters").addEventListener("input", filter);
for (const button of all("thead button")) button.addEventListener("click", () => sort(button.parentElement));
filter();
