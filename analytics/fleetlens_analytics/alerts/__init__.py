"""Sends the notifications that the incidents job has queued to the destinations in the settings.

Read the files in this order:

1. `notifier` is the job. It reads the pending notifications and stores the result of each attempt.
2. `delivery_queue` orders, paces and retries one destination's notifications.
3. `wording` writes the text of an alert. `excerpt` and `links` supply parts of it.
4. `destinations` has one file for each type of destination, which builds its HTTP request.
5. `http_client` sends the request.

`sample` sends the test alert for `fleetlens alerts test`.
"""
