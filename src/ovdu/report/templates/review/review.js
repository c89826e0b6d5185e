// Drawing the cards and handling clicks. Only one page of cards exists at a time.
const cards = byId("cards"), closer = byId("closer"), filters = [...byId("filters").children];
const ticked = new Set();
// `listed` is what the filter passed when it was chosen, so a moved picture stays in view.
// `style` narrows a pile to one group, and is null otherwise.
let filter, style, listed, page, lastTicked, enlarged;

const passes = (name, style = null) => picture => (style === null || picture.style === style)
  && (name === "all" || (name === "moved" ? isMoved(picture) : picture.pile === name));
const pageCount = () => Math.max(1, Math.ceil(listed.length / perPage));
const clamp = (value, count) => Math.max(0, Math.min(value, count - 1));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const pictureOf = card => pictures[card.dataset.index];
const tickedHere = () => [...cards.children].map(pictureOf).filter(picture => ticked.has(picture));
const imageOf = (src, alt) => Object.assign(new Image(), {src, alt});

function fillThumbnails() {
  const bundles = new Map(), isLoading = document.readyState === "loading";
  const empty = cards.querySelectorAll(".frame:empty");
  for (const frame of empty) {
    const {index} = pictureOf(frame.parentNode), number = Math.floor(index / perPage);
    const bundle = byId(`thumbnails-${number}`);
    if (!hasThumbnails) frame.append("Click to look");
    if (!bundle || (isLoading && !bundle.nextSibling)) continue;  // not all here yet
    if (!bundles.has(number)) bundles.set(number, bundle.textContent.split(" "));
    frame.append(imageOf(bundles.get(number)[index % perPage], ""));
  }
  if (empty.length && isLoading) setTimeout(fillThumbnails, 100);
}

function paintPicture(element, picture) {
  element.dataset.pile = picture.pile;
  for (const button of element.querySelectorAll(".piles button")) button.ariaPressed = button.value === picture.pile;
  const score = picture.row.score.toFixed(2).replace("-", "−");
  element.querySelector(".score").textContent = isMoved(picture) ? `✓ ${score}` : score;
}

function paint() {
  for (const card of cards.children) {
    paintPicture(card, pictureOf(card));
    card.querySelector("input").checked = ticked.has(pictureOf(card));
  }
  if (closer.open) paintPicture(closer, enlarged);
  for (const button of filters) {
    button.ariaPressed = button.value === filter && style === null;
    button.querySelector("b").textContent = pictures.filter(passes(button.value)).length.toLocaleString("en");
  }
  byId("page").value = page + 1;
  byId("page").max = byId("pages").textContent = pageCount();
  byId("selection").hidden = !ticked.size;
  byId("ticked").textContent = ticked.size.toLocaleString("en");
  const elsewhere = ticked.size - tickedHere().length;
  byId("elsewhere").textContent = elsewhere ? `${elsewhere.toLocaleString("en")} of these on other pages` : "";
  byId("tick-range").disabled = ticked.size < 2;
  if (hasStyles) paintStyles();
  keep("view", {filter, style, page, isInFile});
  byId("undo").disabled = !undoable.length;
  byId("save").classList.toggle("unsaved", !isInFile);
  document.documentElement.style.scrollPaddingBottom = `${byId("bar").offsetHeight + 8}px`;
}

function tell(text) {
  byId("message").textContent = text;
  byId("message").parentNode.hidden = !text;
  byId("overrule").hidden = true;
}

function makeCard(picture) {
  const card = byId("card").content.firstElementChild.cloneNode(true);
  card.dataset.index = picture.index;
  card.title = picture.row.path;
  card.querySelector(".name").textContent = picture.row.path.split("/").at(-1);
  const copies = picture.copies.length > 1 && `×${picture.copies.length}`;
  card.querySelector(".tag").textContent = [copies, picture.style].filter(Boolean).join(" ");
  for (const control of card.querySelectorAll("button, input")) control.tabIndex = -1;
  return card;
}

function turnTo(number) {
  page = clamp(number || 0, pageCount());
  cards.replaceChildren(...listed.slice(page * perPage, (page + 1) * perPage).map(makeCard));
  fillThumbnails();
  paint();
  scrollTo(0, 0);
  cards.firstChild?.focus({preventScroll: true});
}

function show(name, ofStyle = null, number = 0) {
  [filter, style, listed] = [name, ofStyle, pictures.filter(passes(name, ofStyle))];
  ticked.clear();
  turnTo(number);
}

function goTo(picture) {
  if (!listed.includes(picture)) show("all");
  const position = listed.indexOf(picture);
  if (Math.floor(position / perPage) !== page) turnTo(Math.floor(position / perPage));
  const card = cards.children[position % perPage];
  card.scrollIntoView({block: "nearest"});
  card.focus({preventScroll: true});
  if (closer.open) enlarge(picture);
  return card;
}

function goOn(picture, by) {
  goTo(listed[clamp(listed.indexOf(picture) + by, listed.length)]);
}

/** The file itself where the browser can show it, and else its thumbnail. */
function enlarge(picture) {
  enlarged = picture;
  const {path} = picture.row, link = closer.querySelector("a");
  link.textContent = path;
  link.href = `file:${path.startsWith("//") ? "" : path.startsWith("/") ? "//" : "///"}${
    path.split("/").map(encodeURIComponent).join("/").replace(/^(\w)%3A/, "$1:")}`;
  const image = imageOf(link.href, "This picture cannot be shown from here.");
  const thumbnail = cards.querySelector(`[data-index="${picture.index}"] img`);
  if (thumbnail) image.addEventListener("error", () => image.src = thumbnail.src, {once: true});
  closer.querySelector(".frame").replaceChildren(image);
  if (!closer.open) closer.showModal();
  paint();
}

function changed(message = "") {
  isInFile = false;
  byId("saving").hidden = true;  // its command names a file that is now out of date
  tell(message);
  paint();
}

function moveAll(chosen, pile) {
  const asked = new Set(chosen), moved = move(chosen.map(picture => [picture, pile]));
  const copies = moved.filter(picture => !asked.has(picture)).length;
  for (const picture of chosen) ticked.delete(picture);
  if (!moved.length) return paint();
  const among = copies ? `, counting ${copies.toLocaleString("en")} exact ${copies === 1 ? "copy" : "copies"}` : "";
  changed(moved.length > 1 || copies ? `Moved ${counted(moved.length, "picture")} to ${pile}${among}.` : "");
}

function undoStep() {
  const step = undo();
  if (!step.length) return;
  changed(step.length > 1 ? `Moved ${counted(step.length, "picture")} back.` : "");
  goTo(step[0]);
}

function tickBetween(ends) {
  const inside = new Set(ends), isEnd = picture => inside.has(picture);
  for (const picture of listed.slice(listed.findIndex(isEnd), listed.findLastIndex(isEnd) + 1)) ticked.add(picture);
  paint();
}

function tick(picture, isRange) {
  if (isRange && ticked.has(lastTicked)) tickBetween([lastTicked, picture]);
  else if (!ticked.delete(picture)) ticked.add(picture);
  lastTicked = picture;
  paint();
}

function tickShown() {
  for (const card of cards.children) ticked.add(pictureOf(card));
  paint();
}

function tickNone() {
  ticked.clear();
  paint();
}

cards.onclick = ({target, shiftKey}) => {
  const card = target.closest("figure");
  if (!card) return;
  card.focus({preventScroll: true});
  if (target.matches("button")) moveAll([pictureOf(card)], target.value);
  else if (target.matches("input") || (shiftKey && target.closest(".frame"))) tick(pictureOf(card), shiftKey);
  else if (target.closest(".frame")) enlarge(pictureOf(card));
};
closer.onclick = ({target}) => target.matches(".piles button") && moveAll([enlarged], target.value);
closer.onclose = () => goTo(enlarged);

for (const button of filters) button.onclick = () => show(button.value);
for (const button of byId("move-ticked").querySelectorAll("button")) button.onclick = () => moveAll([...ticked], button.value);
for (const [id, action] of Object.entries({
  previous: () => turnTo(page - 1), next: () => turnTo(page + 1), undo: undoStep, save, load: () => byId("file").click(),
  "tick-shown": tickShown, "tick-none": tickNone, "tick-range": () => tickBetween(ticked),
  "look-previous": () => goOn(enlarged, -1), "look-next": () => goOn(enlarged, 1), close: () => closer.close(),
  arrived: () => { isInFile = true; byId("saving").hidden = true; paint(); },
})) byId(id).onclick = action;
byId("page").onchange = ({target}) => turnTo(Math.round(target.value) - 1);
onstorage = ({key}) => {
  if (key !== `${storageKey} moves` && key !== `${storageKey} undo`) return;
  resume();
  changed();
};

resume();
const view = recall("view"), resumed = pictures.filter(isMoved).length;
if (resumed) tell(`Resumed with ${counted(resumed, "correction")} from this browser.`);
show(view.filter ?? "all", view.style, view.page);
