// What a reader would find wrong with the page as it is laid out. Returns lists of offenders.
() => {
  const channels = (colour) => colour.match(/[\d.]+/g).map(Number);
  const luminance = (colour) => {
    const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = channels(colour).map((c) => linear(c / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  // As WCAG 2 defines it.
  const contrast = (colour, element) => {
    const [dark, light] = [colour, behind(element)].map(luminance).sort((a, b) => a - b);
    return (light + 0.05) / (dark + 0.05);
  };
  const all = (selector) => [...document.querySelectorAll(selector)];
  const ink = (element) => getComputedStyle(element)[element.ownerSVGElement ? "fill" : "color"];
  const paint = (element) => {
    const style = getComputedStyle(element);
    return style.fill === "none" ? style.stroke : style.fill;
  };
  const sticksOut = (element, frame) => {
    const own = element.getBoundingClientRect(), outer = frame.getBoundingClientRect();
    const isBeside = own.left < outer.left - 1 || own.right > outer.right + 1;
    return isBeside || own.top < outer.top - 1 || own.bottom > outer.bottom + 1;
  };
  const pixels = (text) => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a;

  all("details").forEach((details) => (details.open = true));
  const hasText = (node) => node.nodeType === Node.TEXT_NODE && node.data.trim();
  const texts = all("body *:not(title)").filter((element) => [...element.childNodes].some(hasText));
  const marks = all("svg g:has(> title) use");
  const name = (elements) => elements.map((element) => element.outerHTML.slice(0, 160));
  return {
    checked: Math.min(texts.length, marks.length),
    paper: luminance(behind(document.body)),
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    faint: name([
      ...texts.filter((text) => contrast(ink(text), text) < 4.5),
      ...marks.filter((mark) => contrast(paint(mark), mark) < 3),
    ]),
    cut: name(all("svg text").filter((text) => sticksOut(text, text.ownerSVGElement))),
    tiny: name(all("svg text").filter((text) => pixels(text) < 9.5)),
  };
}
