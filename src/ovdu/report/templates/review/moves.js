// The review itself: which pile each picture is in now, kept in the browser so that it outlives the tab.
const byId = id => document.getElementById(id);
const {columns, rows, ids, storageKey, perPage, hasThumbnails} = JSON.parse(byId("manifest").textContent);
const pictures = rows.map((cells, index) => {
  const row = Object.fromEntries(columns.map((name, at) => [name, cells[at]]));
  return {index, id: ids[index], row, pile: row.domain};
});
const undoable = [];
const isMoved = picture => picture.pile !== picture.row.domain;

function recall(part) {
  try {
    return JSON.parse(localStorage.getItem(`${storageKey} ${part}`)) ?? {};
  } catch {
    return {};
  }
}

function keep(part, value) {
  try {
    localStorage.setItem(`${storageKey} ${part}`, JSON.stringify(value));
  } catch {  // storage is full or turned off
    byId("unkept").hidden = false;
  }
}

function resume() {
  const moves = recall("moves");
  for (const picture of pictures) picture.pile = moves[picture.id] ?? picture.row.domain;
}

/** Changes only these entries of what is kept, since another tab may have added its own. */
function place(moves) {
  const kept = recall("moves");
  for (const [picture, pile] of moves) {
    picture.pile = pile;
    kept[picture.id] = isMoved(picture) ? pile : undefined;
  }
  keep("moves", kept);
}

/** One step, however many pictures. Returns how many changed piles. */
function move(moves) {
  const changes = moves.filter(([picture, pile]) => picture.pile !== pile);
  if (changes.length) undoable.push(changes.map(([picture]) => [picture, picture.pile]));
  place(changes);
  return changes.length;
}

function undo() {
  const step = undoable.pop() ?? [];
  place(step);
  return step.map(([picture]) => picture);
}

function correctedManifest() {
  const current = picture => isMoved(picture) ? {...picture.row, domain: picture.pile, sorted_by: "user"} : picture.row;
  return manifestText([columns, ...pictures.map(current).map(row => columns.map(name => row[name]))]);
}

/** Adds a file's corrections to those made here, so that loading never costs any. */
function loadCorrections(text) {
  const listed = readManifest(text), words = pictures[0].row.describe;
  const other = listed.find(({describe}) => describe && plain(describe).replace(/^'/, "") !== plain(words).replace(/^'/, ""));
  if (other) throw new Error(`it was sorted by other words, “${other.describe}”`);
  const evened = path => path.trim().normalize().replace(/\r\n?/g, "\n");
  const byPath = new Map([evened, String].flatMap(spelling => pictures.map(each => [spelling(each.row.path), each])));
  const found = listed.map(({path, pile}) => [byPath.get(path) ?? byPath.get(evened(path)), pile]).filter(([picture]) => picture);
  if (!found.length) throw new Error("it lists none of these pictures");
  const corrections = found.filter(([picture, pile]) => pile !== picture.row.domain);
  move(corrections);
  return {loaded: corrections.length, unknown: listed.length - found.length};
}
