// The HTTP API. The token lives in this tab alone, and goes only in a header.

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const session = sessionStorage;

/** `path\`v1/messages/${id}\`` escapes each value. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

// A payload's long numbers must be shown as they were sent.
const exactly = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value;

export async function send(method, route, body) {
  const url = new URL(route, location.href);
  if (session.namespace) url.searchParams.set("namespace", session.namespace);
  const headers = session.token ? { authorization: `Bearer ${session.token}` } : {};
  const response = await fetch(url, { method, headers, body: body === undefined ? body : JSON.stringify(body) });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Refused(response.status, refusal?.error?.message ?? response.statusText);
}

const call = async (...request) => JSON.parse(await (await send(...request)).text(), exactly);
export const get = (route) => call("GET", route);
export const post = (route, body) => call("POST", route, body);
export const remove = (route) => call("DELETE", route);

const PAGE = 50;
/** Each call looks at a bounded number of messages, so a rare kind may take several. */
const MOST_CALLS = 8;

export async function search(filter, cursor) {
  const reports = [];
  let next = cursor ? Number(cursor) : null;
  for (let calls = 0; calls < MOST_CALLS; calls++) {
    const page = await post("v1/search", { filter, page: { cursor: next, limit: PAGE - reports.length, newest_first: true, brief: true } });
    reports.push(...page.reports);
    next = page.next;
    if (!next || reports.length >= PAGE) break;
  }
  return { reports, next };
}

export async function signIn(code) {
  const { token, id } = await post(path`v1/sign-in?code=${code}`);
  Object.assign(session, { token, tokenId: id });
}

export async function signOut() {
  // A token that was pasted in has other uses.
  if (session.tokenId) await remove(path`v1/tokens/${session.tokenId}`).catch(() => {});
  session.clear();
}
