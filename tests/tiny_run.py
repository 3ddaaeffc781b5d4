"""A whole recipe, small enough to train in seconds."""


def tiny_overrides(model_folder, run_dir, *more):
    return [
        *(f"model.name={model_folder}", "model.precision=fp32", "model.device=cpu", f"run.dir={run_dir}"),
        *(
            "run.steps=4",
            "run.timeout_s=300",
            "data.world.people=40",
            "data.world.towns=8",
            "data.world.hops=2",
            "data.world.search_share=1",
            "flow.groups_per_step=4",
        ),
        *(
            "warm_start.demonstrations=16",
            "warm_start.epochs=25",
            "warm_start.batch_size=8",
            "warm_start.lr=0.02",
        ),
        *(
            "learner.lr=1e-3",
            "learner.micro_batch_tokens=512",
            "env.max_action_tokens=32",
            "generator.temperature=1",
            *more,
        ),
    ]
