"""A job, as people and Prometheus see it. It runs in a process of its own.

`probe` surveys a server, and `watcher` all of them, once a second. `digest` turns their reports
into a `snapshot`, which `diagnosis` puts into words and `history` remembers. `page`, `metrics` and
`terminal` show it, and `app` serves the first two. `launch` starts all that for a job.
"""
