"""How a browser becomes a `Caller`, with a token or through single sign-on.

Read in this order:

1. `sessions.py`: what a session is, and when it ends. `../cookies.py` signs it.
2. `groups.py`: a person's scopes and limits.
3. `provider.py`: the exchange with the OpenID provider.
4. `failures.py`: the rate limit on failed sign-ins.

`pages/sign_in.py` and `pages/sign_on.py` have the pages that use them.
"""
