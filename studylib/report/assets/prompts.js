"use strict";
// The table of prompts. Text reaches the page only through textContent.
const PAGE = 50;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
let columns, rows, matching, start;

function element(tag, parent, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

const get = (row, column) => row[columns.indexOf(column)];
const changed = (row) => get(row, "clean_choice") !== get(row, "edited_choice");

function choose() {
  const set = data.sets[byId("set").selectedIndex];
  columns = set.columns;
  rows = set.rows.map((row) => row.map((cell) => (Array.isArray(cell) ? data.strings[cell[0]] : cell)));
  const statuses = new Set(rows.map((row) => get(row, "status")).filter(Boolean));
  byId("status").replaceChildren(new Option("any", ""), ...[...statuses].map((status) => new Option(status)));
  byId("changed").disabled = !columns.includes("edited_choice");
  byId("changed").checked &&= !byId("changed").disabled;
  byId("table").tHead.replaceChildren();
  const head = element("tr", byId("table").tHead);
  columns.forEach((column, i) => {
    const th = element("th", head);
    element("button", th, column.replaceAll("_", " ")).onclick = () => {
      const sign = th.ariaSort === "ascending" ? -1 : 1;
      for (const other of head.cells) other.ariaSort = null;
      th.ariaSort = sign > 0 ? "ascending" : "descending";
      rows.sort((a, b) => sign * ((a[i] > b[i]) - (a[i] < b[i])));
      filter();
    };
  });
  filter();
}

function filter() {
  const [words, status] = [byId("search").value.toLowerCase(), byId("status").value];
  matching = rows.filter(
    (row) =>
      (!status || get(row, "status") === status) &&
      (!byId("changed").checked || changed(row)) &&
      row.some((cell) => typeof cell === "string" && cell.toLowerCase().includes(words)),
  );
  show(0);
}

function show(first) {
  start = first;
  const [body, end] = [byId("table").tBodies[0], Math.min(start + PAGE, matching.length)];
  body.replaceChildren();
  for (const row of matching.slice(start, end)) {
    const tr = element("tr", body);
    tr.classList.toggle("changed", changed(row));
    row.forEach((cell, i) => {
      const td = element("td", tr);
      td.className = typeof cell === "number" ? "number" : columns[i].endsWith("text") ? "text" : "";
      element("div", td, cell);
    });
  }
  byId("count").textContent = end ? `${start + 1} to ${end} of ${matching.length}` : "No prompt matches";
  byId("previous").disabled = start === 0;
  byId("next").disabled = end === matching.length;
}

// A leading apostrophe keeps a spreadsheet from running text as a formula.
const csvCell = (cell) =>
  typeof cell === "number" ? cell : `"${cell.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;

byId("csv").onclick = () => {
  const text = [columns, ...matching].map((row) => row.map(csvCell).join(",") + "\r\n").join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "prompts.csv" }).click();
};
for (const set of data.sets) byId("set").add(new Option(set.name, set.name));
for (const link of document.querySelectorAll("[data-set]")) {
  link.onclick = () => {
    byId("set").value = link.dataset.set;
    choose();
  };
}
for (const id of ["status", "changed", "search"]) byId(id).oninput = filter;
byId("set").onchange = choose;
byId("previous").onclick = () => show(start - PAGE);
byId("next").onclick = () => show(start + PAGE);
choose();
