// What is seen and pressed. Only one page of cards exists at a time.
const cards = byId("cards"), closer = byId("closer"), filters = [...byId("filters").children];
const ticked = new Set();
// `listed` is what the filter passed when it was chosen, so a moved picture stays in view.
let filter, listed, page, lastTicked, enlarged;
// A page cannot learn whether a download arrived, so only the reviewer can say that the work is in a file.
let isInFile = recall("view").isInFile ?? true;

const passes = name => picture => name === "all" || (name === "moved" ? isMoved(picture) : picture.pile === name);
const pageCount = () => Math.max(1, Math.ceil(listed.length / perPage));
const clamp = (value, count) => Math.max(0, Math.min(value, count - 1));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const pictureOf = card => pictures[card.dataset.index];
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
    button.ariaPressed = button.value === filter;
    button.querySelector("b").textContent = pictures.filter(passes(button.value)).length.toLocaleString("en");
  }
  byId("page").value = page + 1;
  byId("page").max = byId("pages").textContent = pageCount();
  byId("selection").hidden = !ticked.size;
  byId("ticked").textContent = ticked.size.toLocaleString("en");
  byId("tick-range").disabled = ticked.size < 2;
  keep("view", {filter, page, isInFile});
  byId("undo").disabled = !undoable.length;
  byId("save").classList.toggle("unsaved", !isInFile);
  document.documentElement.style.scrollPaddingBottom = `${byId("bar").offsetHeight + 8}px`;
}

function tell(text) {
  byId("message").textContent = text;
  byId("message").hidden = !text;
}

function makeCard(picture) {
  const card = byId("card").content.firstElementChild.cloneNode(true);
  card.dataset.index = picture.index;
  card.title = picture.row.path;
  card.querySelector(".name").textContent = picture.row.path.split("/").at(-1);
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

function show(name, number = 0) {
  [filter, listed] = [name, pictures.filter(passes(name))];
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

function isInSight(card) {
  const {top, bottom} = card.querySelector(".frame").getBoundingClientRect(), middle = (top + bottom) / 2;
  return middle > 0 && middle < byId("bar").getBoundingClientRect().top;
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

function moveOne(picture, pile) {
  if (move([[picture, pile]])) changed();
}

function moveTicked(pile) {
  const count = move([...ticked].map(picture => [picture, pile]));
  ticked.clear();
  if (count) changed(`Moved ${counted(count, "picture")} to ${pile}.`);
  else paint();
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

/** Under a name of its own. Given a taken one, a browser adds "(1)", and the plain name stays an older file's. */
function save() {
  const now = new Date(), local = new Date(now - 60_000 * now.getTimezoneOffset());
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([correctedManifest()], {type: "text/csv"}));
  link.download = `corrected-${local.toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-")}.csv`;
  link.click();
  byId("saved-name").textContent = link.download;
  byId("saving").hidden = false;
  tell("");
  paint();
}

function load(file, text) {
  try {
    if (text.includes("\uFFFD") && !pictures.some(({row}) => row.path.includes("\uFFFD"))) throw new Error("it is not saved as UTF-8");
    const {loaded, unknown} = loadCorrections(text);
    const others = unknown ? ` It also lists ${counted(unknown, "picture")} that this page lacks and will not save.` : "";
    changed(`Added ${counted(loaded, "correction")} from ${file.name}.${others}`);
  } catch (error) {
    tell(`Nothing was loaded from ${file.name}: ${error.message}.`);
  }
}

cards.onclick = ({target, shiftKey}) => {
  const card = target.closest("figure");
  if (!card) return;
  card.focus({preventScroll: true});
  if (target.matches("button")) moveOne(pictureOf(card), target.value);
  else if (target.matches("input") || (shiftKey && target.closest(".frame"))) tick(pictureOf(card), shiftKey);
  else if (target.closest(".frame")) enlarge(pictureOf(card));
};
closer.onclick = ({target}) => target.matches(".piles button") && moveOne(enlarged, target.value);
closer.onclose = () => goTo(enlarged);

onkeydown = event => {
  if (event.altKey || event.target.matches("#page")) return;
  const card = event.target.closest("figure");
  // A key acts only on a picture that is in sight. Otherwise it chooses the first that is.
  const onChosen = act => () => {
    if (closer.open) act(enlarged);
    else if (card && isInSight(card)) act(pictureOf(card));
    else [...cards.children].find(isInSight)?.focus({preventScroll: true});
  };
  const step = by => onChosen(picture => goOn(picture, by));
  const moveTo = pile => ticked.size && !closer.open ? () => moveTicked(pile) : onChosen(picture => {
    moveOne(picture, pile);
    goOn(picture, 1);
  });
  const perRow = getComputedStyle(cards).gridTemplateColumns.split(" ").length;
  const withControl = {s: save, ...!event.shiftKey && {z: undoStep}};
  const alone = {
    ...withControl, arrowleft: step(-1), arrowright: step(1), f: moveTo("forget"), r: moveTo("retain"), u: moveTo("unsure"),
    ...!closer.open && {
      arrowup: step(-perRow), arrowdown: step(perRow), n: () => turnTo(page + 1), p: () => turnTo(page - 1),
      a: tickShown, escape: tickNone,
      ...card && {enter: onChosen(enlarge), " ": onChosen(picture => tick(picture, event.shiftKey))},
    },
  };
  const action = (event.ctrlKey || event.metaKey ? withControl : alone)[event.key.toLowerCase()];
  if (action) {
    event.preventDefault();
    action();
  }
};

for (const button of filters) button.onclick = () => show(button.value);
for (const button of byId("move-ticked").querySelectorAll("button")) button.onclick = () => moveTicked(button.value);
for (const [id, action] of Object.entries({
  previous: () => turnTo(page - 1), next: () => turnTo(page + 1), undo: undoStep, save, load: () => byId("file").click(),
  "tick-shown": tickShown, "tick-none": tickNone, "tick-range": () => tickBetween(ticked),
  "look-previous": () => goOn(enlarged, -1), "look-next": () => goOn(enlarged, 1), close: () => closer.close(),
  arrived: () => { isInFile = true; byId("saving").hidden = true; paint(); },
})) byId(id).onclick = action;
byId("page").onchange = ({target}) => turnTo(Math.round(target.value) - 1);
byId("file").onchange = ({target}) => {
  const [file] = target.files, reader = new FileReader();  // unlike file.text(), it reads Excel's UTF-16
  reader.onloadend = () => load(file, reader.result ?? "");
  if (file) reader.readAsText(file);
  target.value = "";
};
onstorage = ({key}) => {
  if (key !== `${storageKey} moves`) return;
  resume();
  changed();
};
onbeforeunload = event => { if (!isInFile && pictures.some(isMoved)) event.preventDefault(); };

resume();
const view = recall("view"), resumed = pictures.filter(isMoved).length;
if (resumed) tell(`Resumed with ${counted(resumed, "correction")} from this browser.`);
show(view.filter ?? "all", view.page);
