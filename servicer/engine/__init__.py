"""The inference engine: continuous batching of one model, on one MLX thread.

`AsyncEngine` takes requests on the event loop and passes them to an `EngineCore` on the MLX thread.
In each step the core asks the `Scheduler` for a `SchedulerOutput`, has the `Executor` run it, and
gives the `ModelRunnerOutput` back to the scheduler, which sends each request its tokens.
"""
