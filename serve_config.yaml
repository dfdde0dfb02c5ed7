# Start with `serve run serve_config.yaml` or `mlx-fleet up`.
# After an edit, `mlx-fleet reload` applies it. docs/configuration.md describes the keys under `args`.

applications:
  - name: mlx-fleet
    import_path: mlx_fleet:build_app
    args:
      models:
        - model: auto              # a Hugging Face id, a folder, or auto
          # name: my-model         # what clients send; default: the id
          # aliases: ["*"]         # other names that they may send; * matches anything
          # min_replicas: 1        # a number (0 allowed) or all; default: 1, and a standby
          max_replicas: all        # all: every node that the model fits on
          # nodes: [studio]        # only these Macs; default: any
          sampling_defaults: model # or openai
          # preferred_sampling_params: {temperature: 0.7}
      enable_request_statistics: false
      api_keys: []                 # for callers that are not trusted
      # api_keys_file: keys.txt    # for `mlx-fleet keys add NAME`
      trusted_networks: []         # CIDRs let in without a key; loopback always is

# The rest is for Ray Serve.

http_options:
  host: 127.0.0.1                  # 0.0.0.0 lets other machines call
  port: 8000

grpc_options:                      # Ray listens for gRPC on every interface
  port: 9000
  grpc_servicer_functions: [mlx_fleet.add_grpc_services]
  enable_reflection: false         # mlx-fleet has its own, which checks the caller

proxy_location: HeadOnly           # the other Macs' ingresses open the ports themselves

logging_config:
  log_level: WARNING
  enable_access_log: false

controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_LOG_TO_STDERR: "0" # Serve's own lines go to its log files only
      RAY_SERVE_GRPC_MAX_MESSAGE_SIZE: "33554432"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "268435456"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1" # a proxy that has died is replaced sooner
      # These make an idle cluster cheaper.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "10000"
      # These make a streamed message several times cheaper.
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
