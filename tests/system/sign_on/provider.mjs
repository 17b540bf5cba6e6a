// An OpenID provider on loopback. Usage: node provider.mjs REDIRECT_URI CLIENT_SECRET. It prints its issuer.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import Provider from "oidc-provider";

const [redirectUri, clientSecret] = process.argv.slice(2);
const GROUPS = { ada: ["search", "billing"], eve: ["sales"] };

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
// To a browser, localhost and 127.0.0.1 are two sites, as a real provider and Fleetlens are.
const issuer = `http://localhost:${server.address().port}`;
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(issuer, {
  clients: [{ client_id: "fleetlens", client_secret: clientSecret, redirect_uris: [redirectUri] }],
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  pkce: { required: () => true },
  // By default these claims are only in the userinfo, not in the ID token.
  claims: { email: ["email"], groups: ["groups"] },
  findAccount: (_, id) => ({ accountId: id, claims: () => ({ sub: id, email: `${id}@example.com`, groups: GROUPS[id] }) }),
  // The built-in pages load a font from the internet.
  features: { devInteractions: { enabled: false } },
  renderError: (context, error) => (context.body = error),
});

async function logIn(request, response) {
  const accountId = new URL(request.url, issuer).searchParams.get("user");
  if (!accountId) {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form><label>User <input name="user"></label><button>Continue</button></form>');
  }
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const answer = provider.callback();
server.on("request", (request, response) => (request.url.startsWith("/interaction/") ? logIn : answer)(request, response));
console.log(`issuer ${issuer}`);
