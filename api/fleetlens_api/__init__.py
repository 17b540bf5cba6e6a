"""The query API and the web pages.

Read in this order:

1. `models/`: the bodies and query parameters of requests and responses.
2. `services/`: plain functions that do the work. They know nothing about HTTP frameworks.
3. `routes/`: the JSON API. Each route calls a service.
4. `pages/`: the HTML pages. They call the same services. Routes and pages never import each other.
5. `mcp/`: the tools for coding agents. They call the same services too.
6. `sign_in/`: browser sessions and single sign-on.
7. `app.py` builds the FastAPI app from these, `access.py` and `error_responses.py`.

These modules are internal. The supported interfaces are the command, the settings, the routes and the views.
"""
