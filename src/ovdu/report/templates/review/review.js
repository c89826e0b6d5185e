"use strict";
const byId = id => document.getElementById(id);
const {columns, rows, perPage} = JSON.parse(byId("manifest").textContent);
const pictures = rows.map((row, index) => ({index, ...Object.fromEntries(columns.map((name, at) => [name, row[at]]))}));
const cards = byId("cards"), filters = [...byId("filters").children];
const undoable = [];
// Only one page of cards exists at a time. A moved picture stays in view until a filter is chosen again.
let filter = "all", shown = pictures, page = 0, isSaved = true;

const isReviewed = picture => picture.sorted_by === "user";
const passes = name => picture => name === "all" || (name === "reviewed" ? isReviewed(picture) : picture.domain === name);
const pageCount = () => Math.max(1, Math.ceil(shown.length / perPage));
const clamp = (value, count) => Math.max(0, Math.min(value, count - 1));
const pictureOf = card => pictures[card.dataset.index];

function fillThumbnails() {
  const bundles = new Map();
  for (const card of cards.querySelectorAll("figure:has(img:not([src]))")) {
    const {index} = pictureOf(card), number = Math.floor(index / perPage);
    const bundle = byId(`thumbnails-${number}`);
    if (!bundle || (document.readyState === "loading" && !bundle.nextSibling)) continue;  // not all here yet
    if (!bundles.has(number)) bundles.set(number, bundle.textContent.split(" "));
    card.querySelector("img").src = `data:image/webp;base64,${bundles.get(number)[index % perPage]}`;
  }
  if (cards.querySelector("img:not([src])") && document.readyState === "loading") setTimeout(fillThumbnails, 100);
}

function paint(card) {
  const picture = pictureOf(card);
  card.dataset.pile = picture.domain;
  for (const button of card.querySelectorAll("button")) button.ariaPressed = button.value === picture.domain;
  card.querySelector("span").textContent = `${isReviewed(picture) ? "✓ " : ""}${picture.score.toFixed(2)}`;
}

function paintBar() {
  for (const button of filters) {
    button.ariaPressed = button.value === filter;
    button.querySelector("b").textContent = pictures.filter(passes(button.value)).length.toLocaleString("en");
  }
  byId("page").value = page + 1;
  byId("page").max = byId("pages").textContent = pageCount();
  byId("save").classList.toggle("unsaved", !isSaved);
}

function makeCard(picture) {
  const card = byId("card").content.firstElementChild.cloneNode(true), link = card.querySelector("a");
  const parts = picture.path.split("/").filter(Boolean);
  card.dataset.index = picture.index;
  card.title = picture.path;
  link.textContent = parts.at(-1);
  link.href = `file:///${parts.map(encodeURIComponent).join("/")}`;
  paint(card);
  return card;
}

function turnTo(number) {
  page = clamp(number || 0, pageCount());
  cards.replaceChildren(...shown.slice(page * perPage, (page + 1) * perPage).map(makeCard));
  fillThumbnails();
  paintBar();
  scrollTo(0, 0);
  cards.firstChild?.focus({preventScroll: true});
}

function show(name) {
  [filter, shown] = [name, pictures.filter(passes(name))];
  turnTo(0);
}

function focusAt(place) {
  place = clamp(place, shown.length);
  if (Math.floor(place / perPage) !== page) turnTo(Math.floor(place / perPage));
  const card = cards.children[place % perPage];
  card?.focus();
  return card;
}

function change(picture, values) {
  Object.assign(picture, values);
  isSaved = false;
  if (!shown.includes(picture)) show("all");
  paint(focusAt(shown.indexOf(picture)));
  paintBar();
}

function move(card, domain) {
  const picture = pictureOf(card);
  undoable.push({...picture});
  change(picture, {domain, sorted_by: "user"});
}

function undo() {
  const earlier = undoable.pop();
  if (earlier) change(pictures[earlier.index], earlier);
}

function save() {
  const quoted = value => /[",\r\n]/.test(value) ? `"${value.replaceAll('"', '""')}"` : value;
  const table = [columns, ...pictures.map(picture => columns.map(name => picture[name]))];
  const lines = table.map(row => `${row.map(String).map(quoted).join(",")}\r\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([lines.join("")], {type: "text/csv"}));
  link.download = "manifest.csv";
  link.click();
  isSaved = true;
  paintBar();
}

cards.onclick = ({target}) => {
  const card = target.closest("figure");
  if (target.matches("button")) move(card, target.value);
  if (target.matches("img")) move(card, pictureOf(card).domain === "forget" ? "retain" : "forget");
};

onkeydown = event => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  const card = event.target.closest("figure");
  const step = by => () => focusAt(card ? shown.indexOf(pictureOf(card)) + by : page * perPage);
  const moveOn = domain => () => card && (move(card, domain), step(1)());
  const perRow = getComputedStyle(cards).gridTemplateColumns.split(" ").length;
  const action = {
    arrowleft: step(-1), arrowright: step(1), arrowup: step(-perRow), arrowdown: step(perRow),
    f: moveOn("forget"), r: moveOn("retain"), u: moveOn("unsure"),
    n: () => turnTo(page + 1), p: () => turnTo(page - 1), z: undo, s: save,
  }[event.key.toLowerCase()];
  if (action) {
    event.preventDefault();
    action();
  }
};

for (const button of filters) button.onclick = () => show(button.value);
byId("previous").onclick = () => turnTo(page - 1);
byId("next").onclick = () => turnTo(page + 1);
byId("page").onchange = ({target}) => turnTo(Math.round(target.value) - 1);
byId("save").onclick = save;
onbeforeunload = event => { if (!isSaved) event.preventDefault(); };
turnTo(0);
