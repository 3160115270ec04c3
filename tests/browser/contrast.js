// The contrast of each visible text of the extension with what lies behind it, as WCAG 2 defines that ratio.
() => {
  const canvas = new OffscreenCanvas(1, 1).getContext('2d', { willReadFrequently: true });
  const luminance = layers => {
    for (const layer of ['white', ...layers]) {
      canvas.fillStyle = layer;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = value => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const behind = element => (element ? [...behind(element.parentElement), getComputedStyle(element).backgroundColor] : []);
  const ratio = (layers, color) => {
    const both = [luminance(layers), luminance([...layers, color])];
    return (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05);
  };
  const ownText = element =>
    [...element.childNodes].flatMap(node => (node.nodeType === Node.TEXT_NODE ? [node.data] : [])).join('').trim();

  const ours = ':is(.jp-gpusnap-panel, .jp-gpusnap-banner, .jp-gpusnap-status)';
  const texts = [...document.querySelectorAll(`${ours}, ${ours} *`)]
    .filter(element => element.checkVisibility() && ownText(element))
    .map(element => [ownText(element), ratio(behind(element), getComputedStyle(element).color)]);
  const marks = [...document.querySelectorAll('.jp-gpusnap-undone .jp-Cell-inputWrapper')].map(element => {
    const mark = getComputedStyle(element, '::before');
    return [mark.content, ratio([...behind(element), mark.backgroundColor], mark.color)];
  });
  return [...texts, ...marks];
};
