// Each pile's pictures by style. Choosing a group lists it, and the bar then moves it whole.
const hasStyles = pictures.some(picture => picture.style);
const styleName = name => name || "unnamed";
const groupMembers = () => style === null ? [] : pictures.filter(passes(filter, style));

function styleButton(pile, name, count) {
  const button = byId("style").content.firstElementChild.cloneNode(true);
  button.value = name;
  button.firstChild.textContent = button.title = styleName(name);
  button.lastChild.textContent = count.toLocaleString("en");
  button.ariaPressed = pile === filter && name === style;
  button.onclick = () => {
    show(pile, name);
    if (!isInSight(cards.firstChild)) byId("review").scrollIntoView();
  };
  return button;
}

function paintStyles() {
  for (const list of byId("styles").querySelectorAll("div")) {
    const {pile} = list.parentNode.dataset, counts = new Map();
    for (const picture of pictures.filter(passes(pile))) counts.set(picture.style, (counts.get(picture.style) ?? 0) + 1);
    const largestFirst = [...counts].sort(([a, ofA], [b, ofB]) => !a - !b || ofB - ofA || a.localeCompare(b));
    list.replaceChildren(...largestFirst.map(([name, count]) => styleButton(pile, name, count)));
  }
  const count = groupMembers().length;
  byId("move-style").hidden = !count || ticked.size > 0;
  byId("style-count").textContent = `${count.toLocaleString("en")} ${styleName(style)}`;
  for (const button of byId("move-style").querySelectorAll("button")) button.hidden = button.value === filter;
}

byId("styles").hidden = !hasStyles;
for (const button of byId("move-style").querySelectorAll("button")) button.onclick = () => moveAll(groupMembers(), button.value);
