"""Plain functions as Nipype nodes, and running a workflow made of them."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
from nipype import IdentityInterface, Node, Workflow
from nipype.interfaces.base import DynamicTraitedSpec, SimpleInterface, isdefined
from nipype.interfaces.io import add_traits

from brainbraid.workflows.fingerprint import code_version, fingerprint


class _Inputs(DynamicTraitedSpec):
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.trait_get().items() if isdefined(value)}

    def get_hashval(self, hash_method: str | None = None) -> tuple[list[tuple[str, str]], str]:
        # Nipype's own hash sees neither into dataclasses nor the content behind a Path.
        hashes = sorted((name, fingerprint(value)) for name, value in self.given().items())
        return hashes, fingerprint(hashes)


class _Call(SimpleInterface):
    input_spec = _Inputs
    output_spec = DynamicTraitedSpec

    def __init__(self, function: Callable[..., Any], outputs: Sequence[str]) -> None:
        super().__init__()
        self.function = function
        self.origin = Path.cwd()
        self.output_names = list(outputs)
        self.error: Exception | None = None
        parameters = inspect.signature(function).parameters
        self.wants_folder = "folder" in parameters
        add_traits(self.inputs, ["code", *(name for name in parameters if name != "folder")])
        own = function.__module__.startswith("brainbraid.")
        self.inputs.code = code_version(function.__module__) if own else inspect.getsource(function)

    def _outputs(self) -> Any:
        return add_traits(super()._outputs(), self.output_names)

    def _run_interface(self, runtime: Any) -> Any:
        arguments = self.inputs.given()
        del arguments["code"]
        if self.wants_folder:
            arguments["folder"] = Path(runtime.cwd)
        try:
            with chdir(self.origin):  # Nipype has entered the node's folder, where relative paths are lost.
                result = self.function(**arguments)
        except Exception as error:
            self.error = error
            raise
        values = result if len(self.output_names) > 1 else [result]
        self._results = dict(zip(self.output_names, values, strict=True))
        return runtime


def step(
    function: Callable[..., Any], outputs: Sequence[str] = ("out",), *, name: str = "", **inputs: Any
) -> Node:
    """Wrap a function as a cached node.

    Its parameters are the node's inputs: paths, dataclasses, small arrays or plain data. A parameter
    named ``folder`` gets the node's own directory to write in. Several ``outputs`` name the items of a
    returned tuple.
    """
    node = Node(_Call(function, outputs), name=name or function.__name__.strip("_"))
    for key, value in inputs.items():
        setattr(node.inputs, key, value)
    return node


def ports(name: str, fields: Sequence[str], **values: Any) -> Node:
    """Make the ``inputnode`` or ``outputnode`` of a workflow."""
    node = Node(IdentityInterface(fields=list(fields)), name=name)
    node.inputs.trait_set(**values)
    return node


def run_workflow(workflow: Workflow, work_dir: Path) -> dict[str, Any]:
    """Run a workflow in this process and return what reaches its ``outputnode``.

    A failing step's own exception is raised, not Nipype's wrapper around it.
    """
    outputnode = workflow.get_node("outputnode")
    sources = {
        field: (source.name, output)
        for source, _, edge in workflow._graph.in_edges(outputnode, data=True)
        for output, field in edge["connect"]
    }
    workflow.base_dir = str(work_dir.resolve())
    workflow.config["execution"].update(
        stop_on_first_crash=True,
        remove_unnecessary_outputs=False,
        create_report=False,
        crashfile_format="txt",
        crashdump_dir=workflow.base_dir,
    )
    errors: list[Exception] = []

    def watch(node: Node, status: str) -> None:
        if status == "exception" and node.interface.error:
            errors.append(node.interface.error)

    logger = logging.getLogger("nipype.workflow")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with np.printoptions(threshold=8):  # Nipype prints every input, whether or not it logs it
            graph = workflow.run("Linear", plugin_args={"status_callback": watch})
    except Exception:
        if errors:
            raise errors[0] from errors[0].__cause__
        raise
    finally:
        logger.disabled = was_disabled
    done = {node.name: node for node in graph.nodes}
    return {field: getattr(done[name].result.outputs, output) for field, (name, output) in sources.items()}
