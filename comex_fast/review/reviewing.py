"""A run under review. Its state is the run's journal, so the page and any number of programs can share it."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from comex_fast.errors import InputError
from comex_fast.inference.naming import DISCARD, Classes
from comex_fast.io.csv_output import looks_like_value
from comex_fast.io.files import Turns
from comex_fast.review import actions
from comex_fast.review.answer_files import CorrectionsFile, NamesFile, PathIndex
from comex_fast.review.first_entries import refined_state, unrefined_actions
from comex_fast.review.questions import IN_DOUBT, Question, next_questions
from comex_fast.review.sorting import Photos, Sorting
from comex_fast.review.typed_answers import Edits, changes_of
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.journal import Changes
from comex_fast.runs.pile import Pile
from comex_fast.runs.versions import Cells, Saved, Version, cells_after, changed_cells, compare

logger = logging.getLogger(__name__)


class Review:
    """Each action is saved at once, and shows in names.csv and corrections.csv. `refine` then renews the results."""

    def __init__(self, run: RunFolder, pile: Pile | None = None) -> None:
        """A job gives the `pile` that it is about to store. Otherwise it is the stored one, whenever that changes."""
        self.run, self.journal, self._own_pile = run, run.journal, pile
        self.lock = Turns(run.path / ".answers.lock")
        """It is held from reading to writing, so that two tabs or programs do not overwrite each other."""
        self.problems: list[str] = []
        """From the last look at the files: each line whose photo the run lacks, and each file that is not written."""
        self._stamp: object = None
        self._sorting: Sorting
        self._open_pile()

    def sorting(self, *, strict: bool = False) -> Sorting:
        """Where every photo is, once any edits to the files are entered. `strict` refuses unknown photos."""
        with self.lock:
            self._open_pile()
            self._begin_journal()
            self._enter_edits(strict)
            return self._show()

    def labels(self) -> dict[str, str]:
        """Each unlabelled photo's label by its path, as `refine` would write it. A blank one is no class."""
        sorting = self.sorting()
        return {sorting.photos.pile.paths[row]: sorting.label_of(row) for row in np.flatnonzero(sorting.is_free)}

    def questions(self, count: int = 20) -> list[Question]:
        return next_questions(self.sorting(), count)

    def in_doubt(self) -> int:
        """The number of photos whose label no answer supports well."""
        return int((self.sorting().doubts > IN_DOUBT).sum())

    def answer(self, question: Question, reply: str | bool) -> int:
        """A label for a "what" question, and True or False for a "same" one. Returns how many other photos followed."""
        cluster = question.labels[0] if question.names_cluster else None

        def answered(sorting: Sorting) -> Changes:
            rows = [self._row(question.paths[0]), *(self._row(path, may_be_known=True) for path in question.paths[1:])]
            return actions.answer(sorting, rows, cluster, reply)

        return self._act("the answer", answered)

    def move(self, paths: Sequence[str | Path], label: str) -> int:
        """Returns how many other photos followed."""

        def moved(sorting: Sorting) -> Changes:
            digests = [sorting.photos.digests[self._row(str(path))] for path in paths]
            return actions.label_photos(sorting, dict.fromkeys(digests, actions.spelled(sorting, label)))

        return self._act(f"the move to {label}", moved)

    def discard(self, paths: Sequence[str | Path]) -> None:
        self.move(paths, DISCARD)

    def rename(self, label: str, name: str) -> str:
        """To another class's name, this merges the two. Returns the label that its photos have now."""
        self._act(f"calling {label} {name}", lambda sorting: actions.rename(sorting, label, name))
        return actions.spelled(self._sorting, name)

    def split(self, label: str) -> None:
        """It undoes the class's last merge, or else parts the class in two."""
        self._act(f"the split of {label}", lambda sorting: actions.split(sorting, label))

    def removed(self, sorting: Sorting | None = None) -> Edits:
        """What an old copy of a file would have taken back or changed. The newer answers stand meanwhile."""
        sorting = sorting or self.sorting()
        outdated = self.journal.note("outdated", [[], []])
        shown = [file.cells(sorting) for file in self.files]
        parts = zip(outdated, shown, strict=True)
        return Edits(*({key: text for key, text in pairs if text != cells.get(key, "")} for pairs, cells in parts))

    def restore(self) -> None:
        """Keep the newer answers."""
        with self.lock:
            self.sorting()
            self.journal.write(outdated=[[], []])

    def accept_removal(self) -> None:
        """Take the old copy's word."""
        with self.lock:
            edits = self.removed()
            self._enter("going back to an older file", changes_of(self._sorting, edits), outdated=[[], []])
            self._show()

    def undoable(self) -> str | None:
        """What `undo` would take back."""
        return self.journal.last_title()

    def undo(self) -> None:
        """Take back the last action, or the last edit to the files."""
        with self.lock:
            self.sorting()
            if not self.undoable():
                raise InputError("there is nothing to undo")
            self.journal.undo()
            self._show()

    def redoable(self) -> str | None:
        """What `redo` would do again."""
        return self.journal.next_title()

    def redo(self) -> None:
        """Do again what `undo` took back, unless another action has come since."""
        with self.lock:
            self.sorting()
            if not self.redoable():
                raise InputError("there is nothing to redo")
            self.journal.redo()
            self._show()

    def followers(self, sorting: Sorting | None = None) -> list[str]:
        """The paths of the photos that followed the last action, if that was a move or an answer."""
        with self.lock:
            sorting = sorting or self.sorting()
            return [sorting.photos.pile.paths[sorting.photos.row_of[digest]] for digest in self._followers(sorting)]

    def take_back_followers(self) -> None:
        """Put those photos where they were. The ones that the user labelled stay."""

        def returned(sorting: Sorting) -> Changes:
            if not (followers := self._followers(sorting)):
                raise InputError("no photo has followed the last action")
            return Changes(moved=followers, taken_back=dict.fromkeys(followers, True))

        self._act("taking back the photos that followed", returned)

    def _followers(self, sorting: Sorting) -> dict[int, int]:
        """By digest, the class that each was in before."""
        last, row_of = self.journal.changes(slice(-1, None)), sorting.photos.row_of
        if not (self.undoable() and last.labels and last.moved and not last.split_off):
            return {}
        before = Sorting(sorting.photos, sorting.classes, self.journal.changes(slice(-1))).numbers
        numbers = {
            digest: int(before[row_of[digest]])
            for digest in last.moved
            if digest in row_of and digest not in last.labels
        }
        places = sorting.place_of_class
        return {
            digest: number for digest, number in numbers.items() if places[number] != sorting.places[row_of[digest]]
        }

    def are_unrefined(self, sorting: Sorting) -> np.ndarray:
        """For each photo, whether its label has changed since the results were written."""
        labels, groups = self.journal.note("refined_labels", []), sorting.photos.pile.groups
        labels[-2:-2] = sorting.classes.own_names[len(labels) - 2 :]  # `refine --add` may have been killed.
        return np.array(labels, object)[groups] != np.array(sorting.labels, object)[sorting.places]

    def note_moves(self, earlier: Pile | None) -> None:
        """Let corrections.csv go on naming photos by the paths that they had in the `earlier` pile."""
        if earlier is None:
            return
        former, now = self.journal.note("former_paths", {}), self.corrections.digest_of
        paths = set(self.photos.pile.paths)
        before = former | dict(zip(earlier.paths, earlier.digests.tolist(), strict=True))
        own = [(path, digest) for path, digest in before.items() if digest in self.photos.row_of]
        if replaced := [[path, digest] for path, digest in own if now.get(path, digest) != digest]:
            Review(self.run, earlier).sorting()  # What was typed so far is about the earlier photos.
            self.journal.write(replaced=self.journal.note("replaced", []) + replaced)
        if moved := {path: digest for path, digest in own if former.get(path) != digest and path not in paths}:
            self.corrections.know(moved)
            self._begin_journal()
            self.journal.write(former_paths=former | moved)

    def _act(self, title: str, action: Callable[[Sorting], Changes]) -> int:
        with self.lock:
            before = self.sorting()
            changes = action(before)
            self._enter(title, changes)
            after = self._show()
        has_changed = np.array(before.labels, object)[before.places] != np.array(after.labels, object)[after.places]
        return int((has_changed & ~np.isin(after.photos.pile.digests, list(changes.labels))).sum())

    def _enter(self, title: str, changes: Changes, versions: dict[str, Version] | None = None, **notes: object) -> None:
        clusters = self._stored().after(changes).classes.clusters
        self.journal.write(title, changes, versions or {}, clusters=clusters, **notes)

    def _stored(self) -> Sorting:
        """By the journal alone."""
        said, old = self.journal.changes(), self._sorting
        clusters = max(old.classes.clusters, self.journal.note("clusters", 0))
        if (said, clusters) != (old.said, old.classes.clusters):
            self._sorting = Sorting(old.photos, Classes(old.classes.base_names, clusters), said)
        return self._sorting

    def _enter_edits(self, strict: bool) -> None:
        sorting, versions, edits, outdated = self._stored(), {}, [], []
        self.corrections.unknown = []
        for file in self.files:
            earlier, shown = self.journal.versions(file.path.name), file.cells(sorting)
            saved = file.read(sorting) if file.path.exists() else Saved(cells_after(earlier), {})
            # A kill may have come between writing the file and noting that.
            own, old = (
                {key: text for key, text in part.items() if text != shown.get(key, "")}
                for part in compare(earlier, saved)
            )
            if own or old:
                versions[file.path.name] = Version(changed_cells(cells_after(earlier), saved.cells), is_typed=True)
            edits.append(own)
            outdated.append(old)
        self.problems = list(self.corrections.unknown)
        if strict and self.problems:
            raise InputError("\n".join(self.problems) + "\nCorrect or delete those lines. Nothing was changed")
        if not versions:
            return
        pending = zip(self.journal.note("outdated", [[], []]), outdated, edits, strict=True)
        merged = [[pair for pair in (dict(pairs) | old).items() if pair[0] not in own] for pairs, old, own in pending]
        self._enter(
            f"the edit to {' and '.join(versions)}", changes_of(sorting, Edits(*edits)), versions, outdated=merged
        )
        if withdrawn := sum(not text for own in edits for text in own.values()):
            logger.warning(
                "%d answers were taken out of the files. Undo on the review page brings them back", withdrawn
            )
        self._show([{key for key, text in own.items() if looks_like_value(text)} for own in edits])

    def _show(self, unprotected: Sequence[set[int]] = (set(), set())) -> Sorting:
        """Bring the files up to date. The `unprotected` cells are written again, for a spreadsheet to keep as text."""
        sorting = self._stored()
        if sorting.classes.clusters > self.journal.note("clusters", 0):  # `refine --add` may have been killed.
            self.journal.write(clusters=sorting.classes.clusters)
        for file, typed in zip(self.files, unprotected, strict=True):
            earlier, wanted = self.journal.versions(file.path.name), file.cells(sorting)
            changes: Cells = changed_cells(cells_after(earlier), wanted)
            try:
                rewritten = {key: wanted.get(key, "") for key in typed} if file.path.exists() else wanted
                file.write(sorting, changes | rewritten)
            except OSError as error:
                if changes or typed:
                    self.problems.append(
                        f"Your answers are saved, but {file.path.name} does not show them yet: {error}"
                    )
                continue
            if changes or (not earlier and file.path.exists()):
                self.journal.write(versions={file.path.name: Version(changes, is_typed=False)})
        return sorting

    def _begin_journal(self) -> None:
        """It is built aside and then moved, so that a kill leaves all of it or none."""
        if self.journal.has_begun():
            return
        real, self.journal = self.journal, type(self.journal)(self.journal.path.with_name(".journal.sqlite.new"))
        try:
            self.journal.path.unlink(missing_ok=True)
            state = refined_state(self.run, self._stored())
            refined = self._stored().after(state)
            shown = {file.path.name: file.cells(refined) for file in self.files if file.path.exists()}
            versions = {name: Version(cells, is_typed=True) for name, cells in shown.items()}
            self._enter("", state, versions, refined_labels=refined.class_labels)
            for title, edits in unrefined_actions(self.run, refined, self.corrections):
                parts = zip(self.files, vars(edits).values(), strict=True)
                versions = {file.path.name: Version(cells, is_typed=False) for file, cells in parts}
                self._enter(title, changes_of(self._stored(), edits), versions)
            self.journal.path.replace(real.path)
        finally:
            self.journal = real

    def _row(self, path: str, may_be_known: bool = False) -> int:
        if (digest := self.corrections.find(path)) is not None:
            return self.photos.row_of[digest]
        if may_be_known and (own := PathIndex(self.photos.pile.paths).find(path)):
            return self.photos.pile.paths.index(own)
        raise InputError(f"{path} is none of the run's unlabelled photos")

    def _open_pile(self) -> None:
        """Again, if a refinement or a report has written it since."""
        files = [self.run.config] if self._own_pile else [self.run.config, self.run.pile]
        stamp = [(file.stat().st_mtime_ns, file.stat().st_ino) for file in files]
        if stamp == self._stamp:
            return
        pile, base_names = self._own_pile or self.run.read_pile(), self.run.read_description()["base_classes"]
        assert pile is not None
        earlier, self.photos = getattr(self, "photos", None), Photos(pile)
        if earlier:
            self.photos.take_graph_of(earlier)
        highest = int(max(pile.groups.max(), pile.first_groups.max()))
        classes = Classes(base_names, max(self.run.count_clusters(), 1 + highest - len(base_names)))
        self._sorting = Sorting(self.photos, classes, Changes())
        self.corrections = CorrectionsFile(self.run, self.photos)
        self.files: list[NamesFile | CorrectionsFile] = [NamesFile(self.run), self.corrections]
        self._stamp = stamp
