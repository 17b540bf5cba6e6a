"""The query API and the web pages.

Internal: the supported interfaces are the command, the settings, the routes and the views.
"""
