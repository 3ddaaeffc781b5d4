// The episode up to a node: as the turns of a chat, or as the tokens that the model read and wrote.

const isChat = (node) => Array.isArray(node.path[0].info.messages);

function textOf(content) {
  if (Array.isArray(content)) return content.map((part) => textOf(part?.text ?? part)).join("\n");
  return typeof content === "string" ? content : content == null ? "" : JSON.stringify(content);
}

// One argument to a line, so that a program among them keeps its own lines.
const argumentsOf = (given) =>
  given?.constructor === Object
    ? Object.entries(given).map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`).join("\n")
    : given;

function rewriteOf({ rewrite }) {
  if (!rewrite) return null;
  const { kept, of, added } = rewrite;
  const change = `The first ${count(kept)} of its ${count(of)} tokens stayed, and ${count(added)} new ones replaced the rest.`;
  return el("div", { class: "rewrite" }, `${REWRITTEN} The context was rewritten here. ${change}`);
}

function tokensOf(node, sought) {
  const pieces = node.path.map((each) => [
    each.wrote && el("span", { class: classes({ wrote: true, here: each === node }) }, marked(each.wrote, sought)),
    rewriteOf(each),
    each.given && el("span", { class: "given" }, marked(each.given, sought)),
  ]);
  return el("pre", { class: "text" }, pieces);
}

function turnsOf(node, sought) {
  const passage = (content, kind = "") => textOf(content) && el("pre", { class: kind }, marked(textOf(content), sought));
  const callsOf = (message) => message.tool_calls ?? [];
  const request = ({ function: call }) => [el("strong", {}, call?.name), passage(argumentsOf(call?.arguments))];
  const given = (message) =>
    el("div", { class: "message given" }, faint(message.role), passage(message.content), callsOf(message).map(request));

  function turn(each) {
    const [wrote = { content: each.wrote }, ...replies] = each.info.messages ?? [];
    const results = callsOf(wrote).map((call) => replies.find((reply) => reply.role === "tool" && reply.tool_call_id === call.id));
    const calls = callsOf(wrote).map((call, n) => {
      const noted = each.info.calls?.[n];
      const result = results[n]?.content ?? noted?.result;
      const heading = result == null ? "no result" : noted?.is_error ? "error" : "result";
      const outcome = el("div", { class: classes({ given: true, result: true, error: noted?.is_error }) }, faint(heading), passage(result));
      return el("div", { class: "call" }, request(call), outcome);
    });
    const said = [faint(`assistant, turn ${turnOf(each)}`), passage(wrote.reasoning_content, "thought"), passage(wrote.content)];
    return [
      el("div", { class: classes({ message: true, wrote: true, here: each === node }) }, said, calls),
      rewriteOf(each),
      replies.filter((reply) => !results.includes(reply)).map(given),
    ];
  }

  const [root, ...turns] = node.path;
  return el("div", { class: "text" }, root.info.messages.map(given), turns.map(turn));
}
