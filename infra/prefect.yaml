# For teams that keep deployments as files: prefect deploy --all --prefect-file infra/prefect.yaml
# The pool's workers need mood-ood installed, and take services and credentials from their own
# environment. Checked: tests/infra/cluster registers it with a real server.
name: mood
pull: []

deployments:
  - &usual
    name: one-class-sweep
    entrypoint: mood.flows.sweep.one_class_sweep
    concurrency_limit: 1
    enforce_parameter_schema: false
    work_pool: { name: mood }
  - { <<: *usual, name: benchmark, entrypoint: mood.flows.benchmark.benchmark }
  - { <<: *usual, name: train, entrypoint: mood.flows.training.train }
  - { <<: *usual, name: tune, entrypoint: mood.flows.tune.tune }
  - { <<: *usual, name: fit, entrypoint: mood.flows.fit.fit }
  - { <<: *usual, name: score, entrypoint: mood.flows.fit.score }
  - { <<: *usual, name: evaluate, entrypoint: mood.flows.fit.evaluate }
  - { <<: *usual, name: update, entrypoint: mood.flows.fit.update }
  - { <<: *usual, name: audit, entrypoint: mood.flows.survey.audit }
  - { <<: *usual, name: embed, entrypoint: mood.flows.survey.embed }
