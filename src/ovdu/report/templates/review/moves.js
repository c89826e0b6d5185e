// The review itself: which pile each picture is in now, kept in the browser so that it outlives the tab.
const UNDOABLE_MOVES = 20_000;  // a browser keeps about 5 MB, and the review itself needs most of that
const byId = id => document.getElementById(id);
const {columns, rows, ids, firstCopies, unsureWithin, storageKey, perPage, hasThumbnails} = JSON.parse(byId("manifest").textContent);
const pictures = rows.map((cells, index) => {
  const row = Object.fromEntries(columns.map((name, at) => [name, cells[at]]));
  return {index, id: ids[index], row, pile: row.domain, style: row.style.replace(/^'/, "")};
});
// No model can tell exact copies apart, so they move together. They share one list, which holds them all.
for (const picture of pictures) (picture.copies = pictures[firstCopies[picture.index]].copies ?? []).push(picture);
const pictureById = new Map(pictures.map(picture => [picture.id, picture]));

// By id, the pile that the reviewer chose, or null for a picture that was moved back.
let choices = {};
// Each step lists [id, earlier choice], or [id] where there was none.
let undoable = [];

const isMoved = picture => picture.pile !== picture.row.domain;
const wasChosen = picture => picture.copies.some(({id}) => id in choices);

function recall(part, otherwise = {}) {
  try {
    return JSON.parse(localStorage.getItem(`${storageKey} ${part}`)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

function keep(part, value) {
  try {
    localStorage.setItem(`${storageKey} ${part}`, JSON.stringify(value));
  } catch {  // storage is full or turned off
    byId("unkept").hidden = false;
  }
}

function applyChoices() {
  for (const {copies} of pictures.filter(picture => picture === picture.copies[0])) {
    const chosen = copies.map(({id}) => choices[id]).find(Boolean);
    for (const copy of copies) copy.pile = chosen ?? copy.row.domain;
  }
}

/** On opening, and whenever another tab has changed what is kept. A new sort may lack some of the pictures. */
function resume() {
  choices = recall("moves");
  undoable = recall("undo", []).map(step => step.filter(([id]) => pictureById.has(id))).filter(step => step.length);
  applyChoices();
}

/** Another tab may have added moves that this one was not told of. */
function catchUp() {
  if (byId("unkept").hidden) resume();
}

function record() {
  let count = 0;
  const tooOld = undoable.findLastIndex(step => (count += step.length) > UNDOABLE_MOVES);
  undoable.splice(0, Math.min(tooOld + 1, undoable.length - 1));
  keep("moves", choices);
  keep("undo", undoable);
  applyChoices();
}

/** One step, however many pictures. Returns those that changed piles, copies included. */
function move(moves) {
  catchUp();
  const wanted = new Map(moves.map(([picture, pile]) => [picture.copies, pile])), step = [], changes = [];
  for (const [copies, pile] of wanted) {
    if (copies.every(copy => copy.pile === pile)) continue;
    for (const copy of copies) {
      step.push(copy.id in choices ? [copy.id, choices[copy.id]] : [copy.id]);
      choices[copy.id] = pile === copy.row.domain ? null : pile;
      if (copy.pile !== pile) changes.push(copy);
    }
  }
  if (step.length) {
    undoable.push(step);
    record();
  }
  return changes;
}

/** Returns the pictures of the step that was undone. */
function undo() {
  catchUp();
  const step = undoable.pop() ?? [];
  for (const [id, earlier] of step) {
    if (earlier === undefined) delete choices[id];
    else choices[id] = earlier;
  }
  record();
  return step.map(([id]) => pictureById.get(id));
}
