# serve run deploy/ray-serve.yaml, or a RayService's serveConfigV2. See docs/ray.md.
http_options:
  host: 127.0.0.1 # 0.0.0.0 to be reachable from other machines
  port: 3000

applications:
  - name: text-generation
    import_path: text_generation_launcher.ray_serve:build_app
    args:
      flags: --model-id HuggingFaceTB/SmolLM2-360M-Instruct --max-batch-total-tokens 32768
    deployments:
      - name: Model
        num_replicas: 2
        ray_actor_options:
          num_cpus: 1 # shared out among the replica's shards, as threads
          num_gpus: 0 # one shard for each
      - name: Ingress
        num_replicas: 1
