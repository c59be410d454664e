"""One model's benchmark. Only a model that needs a GPU loads torch."""

import os
import platform

from worldengine.engine import Engine
from worldengine.runtime.hub import find
from worldengine.settings import Settings, validated
from worldengine.tools.bench.measure import Plan, measure, open_engine
from worldengine.tools.bench.report import Report
from worldengine.tools.bench.timing import h264


def run(plan: Plan) -> Report:
    validated(Settings, plan.settings)
    engine = Engine(plan.model, **plan.options)
    spec, cpu = engine.spec(), f"{os.cpu_count()} {platform.machine()} cores"
    report = Report(spec.name, "none", f"{spec.width}×{spec.height}", h264() is not None, cpu)
    if files := spec.files(engine.runtime.options):
        here = (
            spec.folder
            or plan.options.get("weights")
            or all(find(f, engine.runtime) for f in files)
        )
        report.weights = "seeded" if spec.stand_in and not here else "real"
    if spec.gpu_gb:
        from worldengine.tools.bench.variants import run_variants

        run_variants(plan, report)
    else:
        measure("default", plan, open_engine(plan, report), report)
    return report
