// The Markdown that models write, as elements. Text never becomes markup, and nothing is loaded.

const INLINE = new RegExp([
  /(?<ticks>`+)(?<code>.{1,2000}?)\k<ticks>/,
  /\*\*(?<strong>\S(?:.{0,2000}?\S)??)\*\*(?!\*)/,
  /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:[^\n]{0,500}?[^\s*_])??)\k<mark>(?![\w*])/,
  /~~(?<del>.{1,500}?)~~/,
  /!?\[(?<label>[^[\]\n]{1,500})\]\((?<address>https?:\/\/[^\s()]{1,2000})\)/,
  // A word with a drive letter, or a backslash before a letter, is a path: its backslashes escape nothing.
  /(?<![^\s("'])(?<path>(?:[A-Za-z]:\\|[^\s`*\\]{0,200}\\{1,2}[A-Za-z0-9])[^\s`]{0,500})/,
  /\\(?<escaped>[\\`*_[\]|~#])/,
].map((part) => part.source).join("|"), "g");
const FENCE = /^(\s*)(```+|~~~+)[^`]*$/;
const HEADING = /^#{1,6} +(.*)/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const QUOTE = /^> ?/;
const RULE = /^(-{3,}|\*{3,})\s*$/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const MAX_DEPTH = 8;

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const { groups, index, 0: match } of text.matchAll(INLINE)) {
    const tag = ["strong", "em", "del"].find((name) => groups[name]);
    const link = { href: groups.address, title: groups.address, target: "_blank", rel: "noreferrer" };
    nodes.push(text.slice(done, index), groups.path ?? groups.escaped ??
      (tag ? html(tag, {}, ...inline(groups[tag]))
        : groups.code ? html("code", {}, groups.code) : html("a", link, groups.label)));
    done = index + match.length;
  }
  return [...nodes, text.slice(done)];
}

function tableRow(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return html("tr", {}, ...cells.map((cell) => html(tag, {}, ...inline(cell.trim()))));
}

// It takes its lines off the front of `lines`, as `block` does.
function takeWhile(lines, wanted) {
  const end = lines.findIndex((line) => !wanted(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

const unindent = (line, width) => line.slice(Math.min(width, line.search(/\S|$/)));

function list(lines, depth) {
  const [, , first] = lines[0].match(ITEM);
  const node = first ? html("ol", { start: first }) : html("ul", {});
  for (let item; (item = lines[0]?.match(ITEM)) && !item[2] === !first;) {
    const own = [lines.shift().slice(item[0].length)];
    const rest = takeWhile(lines, (line) => !line.trim() || line.search(/\S/) > item[1].length);
    own.push(...rest.map((line) => unindent(line, item[0].length)));
    node.append(html("li", {}, ...blocks(own, depth + 1)));
  }
  return node;
}

function block(lines, depth) {
  const [line, next = ""] = lines;
  if (FENCE.test(line)) {
    const [, indent, fence] = lines.shift().match(FENCE);
    const code = takeWhile(lines, (line) => !line.trim().startsWith(fence));
    lines.shift();
    return html("pre", {}, code.map((line) => unindent(line, indent.length)).join("\n"));
  }
  if (HEADING.test(line)) return html("h3", {}, ...inline(lines.shift().match(HEADING)[1]));
  if (RULE.test(line)) return lines.shift() && html("hr", {});
  if (ITEM.test(line) && depth < MAX_DEPTH) return list(lines, depth);
  if (QUOTE.test(line) && depth < MAX_DEPTH) {
    const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return html("blockquote", {}, ...blocks(quoted, depth + 1));
  }
  if (line.includes("|") && TABLE_RULE.test(next)) {
    lines.splice(0, 2);
    const rows = takeWhile(lines, (line) => line.includes("|")).map((row) => tableRow(row, "td"));
    return html("div", { class: "scroll" }, html("table", {}, tableRow(line, "th"), ...rows));
  }
  const starts = [FENCE, HEADING, ITEM, QUOTE, RULE, /^\s*($|\|)/];
  const text = [lines.shift(), ...takeWhile(lines, (line) => !starts.some((start) => start.test(line)))];
  return html("p", {}, ...inline(text.join("\n")));
}

function blocks(lines, depth) {
  const nodes = [];
  while (takeWhile(lines, (line) => !line.trim()) && lines.length) nodes.push(block(lines, depth));
  return nodes;
}

const markdown = (text) => blocks(text.split(/\r?\n/), 0);
