// The keyboard. A key moves only what the reviewer can see: a visible picture, or those ticked on this page.
function isInSight(card) {
  const {top, bottom} = card.querySelector(".frame").getBoundingClientRect(), middle = (top + bottom) / 2;
  return middle > 0 && middle < byId("bar").getBoundingClientRect().top;
}

onkeydown = event => {
  if (event.altKey || event.target.matches("#page")) return;
  const card = event.target.closest("figure");
  // Where the chosen picture is out of sight, a key only chooses the first that is in sight.
  const onChosen = act => () => {
    if (closer.open) act(enlarged);
    else if (card && isInSight(card)) act(pictureOf(card));
    else [...cards.children].find(isInSight)?.focus({preventScroll: true});
  };
  const step = by => onChosen(picture => goOn(picture, by));
  const moveTo = pile => {
    if (event.repeat) return () => {};  // a held key would run on through pages that nobody has seen
    if (tickedHere().length && !closer.open) return () => moveAll(tickedHere(), pile);
    return onChosen(picture => {
      moveAll([picture], pile);
      goOn(picture, 1);
    });
  };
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
