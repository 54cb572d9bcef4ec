// The first click of a double click may move a row or change the page. Its second is then ignored,
// since it would press whatever has come under the pointer.

export function ignoreStrayClicks() {
  let first = null;
  function onclick(event) {
    const control = event.target.closest("a, button");
    if (event.detail === 1) first = control;
    const isSame = control === first || (control?.id && control.id === first?.id);
    if (event.detail < 2 || !control || isSame) return;
    event.preventDefault();
    event.stopPropagation();
  }
  addEventListener("click", onclick, { capture: true });
}
