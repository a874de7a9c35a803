"""A run under review. Its state is the run's files, so the page and any number of programs can share it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from comex_fast.csv_input import same_name
from comex_fast.discovery.communities import FREE
from comex_fast.errors import InputError
from comex_fast.files import read_json, write_json
from comex_fast.inference.naming import DISCARD
from comex_fast.review import actions
from comex_fast.review.answers import AnswerFiles, Answers
from comex_fast.review.questions import IN_DOUBT, Question, next_questions
from comex_fast.review.sorting import Sorter, Sorting
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.pile import Pile

_MOST_UNDOS = 100


class Review:
    """Each action is saved at once to names.csv and corrections.csv. `refine` then applies them to the run."""

    def __init__(self, run: RunFolder) -> None:
        self.run, self._undo_file = run, run.path / ".undo.json"
        self._stamp: object = None
        self._sorting: Sorting | None = None
        self.unknown_files: list[str] = []
        """A message for each line of corrections.csv whose file the run does not have."""
        self._open_pile()

    def sorting(self) -> Sorting:
        """Where every photo belongs by the files as they are now."""
        self._open_pile()
        answers, self.unknown_files = self.files.read()
        answers |= followed_renames(self.run, self.files, answers)
        if self._sorting is None or self._sorting.answers != answers:
            self._sorting = self.sorter.sort(answers)
        return self._sorting

    def labels(self) -> dict[str, str]:
        """Each unlabelled photo's label by its path, as `refine` would write it. A blank one is no class."""
        sorting = self.sorting()
        return {self.sorter.pile.paths[row]: sorting.label_of(row) for row in self.sorter.row_of.values()}

    def questions(self, count: int = 20) -> list[Question]:
        return next_questions(self.sorting(), count)

    def in_doubt(self) -> int:
        """The number of photos whose label no answer supports well."""
        return int((self.sorting().doubts > IN_DOUBT).sum())

    def answer(self, question: Question, reply: str | bool) -> None:
        """A label for a "what" question, and True or False for a "same" one."""
        self._act("the answer", lambda sorting: actions.answer(sorting, question, reply))

    def move(self, paths: Sequence[str | Path], label: str) -> None:
        self._act(f"the move to {label}", lambda sorting: actions.move(sorting, list(map(str, paths)), label))

    def discard(self, paths: Sequence[str | Path]) -> None:
        self.move(paths, DISCARD)

    def rename(self, label: str, name: str) -> str:
        """To another class's name, this merges the two. Returns the label that its photos have now."""
        self._act(f"calling {label} {name}", lambda sorting: actions.rename(sorting, label, name))
        return actions.spelled(self.sorting(), name)

    def split(self, label: str) -> None:
        self._act(f"the split of {label}", lambda sorting: actions.split(sorting, label))

    def removed(self) -> Answers:
        """The answers that another program has taken out of the files since the last action."""
        return self.files.removed(self.sorting().answers)

    def restore(self) -> None:
        self._act("restoring answers", lambda _: self.removed())

    def accept_removal(self) -> None:
        with self.files.lock:
            self.files.change(Answers())

    def undoable(self) -> str | None:
        """What `undo` would take back."""
        return steps[-1]["title"] if (steps := self._undo_steps()) else None

    def undo(self) -> None:
        """Take back the last action, except where another program has changed its cells since."""
        with self.files.lock:
            if not (steps := self._undo_steps()):
                raise InputError("there is nothing to undo")
            before, after = (Answers(**steps[-1][part]) for part in ("before", "after"))
            self.files.change(before.where(after, self.files.read()[0]))
            write_json(self._undo_file, steps[:-1])

    def _act(self, title: str, action: Callable[[Sorting], Answers]) -> None:
        with self.files.lock:
            changes = action(self.sorting())
            step = {"title": title, "before": vars(self.files.read()[0].at(changes)), "after": vars(changes)}
            self.files.change(changes)
            write_json(self._undo_file, [*self._undo_steps(), step][-_MOST_UNDOS:])

    def _undo_steps(self) -> list[dict]:
        return read_json(self._undo_file) if self._undo_file.exists() else []

    def _open_pile(self) -> None:
        """Again, if a refinement or a report has written it since."""
        stamp = [(file.stat().st_mtime_ns, file.stat().st_ino) for file in (self.run.pile, self.run.config)]
        if stamp != self._stamp:
            pile = self.run.read_pile()
            assert pile is not None
            self.sorter = Sorter(pile, self.run.read_description()["base_classes"], self.run.count_clusters())
            files = answer_files(self.run, pile, len(self.sorter.clusters))
            self.files, self._stamp, self._sorting = files, stamp, None


def answer_files(run: RunFolder, pile: Pile, clusters: int) -> AnswerFiles:
    paths = (path for path, label in zip(pile.paths, pile.known, strict=True) if label == FREE)
    return AnswerFiles(run, run.read_description()["base_classes"], clusters, paths)


def followed_renames(run: RunFolder, files: AnswerFiles, answers: Answers) -> Answers:
    """Changes that let corrections follow a class which was renamed, in names.csv or as a folder, since `refine`."""
    refinement = run.read_refinement()
    now = [*files.base_names, *(answers.names.get(cluster, "") for cluster in files.clusters)]
    in_use = set(map(same_name, [*now, *files.clusters, DISCARD]))
    pairs = zip(refinement.labels if refinement else [], now, strict=False)
    renamed = {old: new for old, new in pairs if new and same_name(old) not in in_use}
    return Answers(corrections={key: renamed[label] for key, label in answers.corrections.items() if label in renamed})
