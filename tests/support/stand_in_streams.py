"""The stand-in driver's streams, events and graphs.

Work runs as soon as it is enqueued, unless its stream is being captured.
"""

import threading
from ctypes import POINTER, c_float, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field

from support.stand_in_library import Refusal, entry_point, require

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # CUstreamCaptureMode
NON_BLOCKING = 1
DISABLE_TIMING = 2
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
Out = POINTER(c_void_p)


@dataclass(eq=False)
class Capture:
    origin: "Stream"
    mode: int
    thread: int = field(default_factory=threading.get_ident)
    work: list = field(default_factory=list)
    invalid: bool = False

    def refuse(self, name, reason):
        self.invalid = True
        raise Refusal(name, reason)


@dataclass(eq=False)
class Stream:
    context: object
    blocking: bool = True
    capture: Capture | None = None
    # The positions in `capture.work` of all that the next work on this stream comes after.
    after: frozenset = frozenset()


@dataclass(eq=False)
class Event:
    context: object
    timed: bool
    seconds: float | None = None
    capture: Capture | None = None
    after: frozenset = frozenset()


@dataclass(eq=False)
class Graph:
    work: list


@dataclass(eq=False)
class GraphExec:
    work: list


class Streams:
    """Part of `StandIn`."""

    def stream(self, handle):
        if (handle or 0) <= PER_THREAD_STREAM:
            for stream in self.all(Stream):
                if stream.capture and stream.blocking and stream.context is self.context:
                    stream.capture.refuse(
                        "STREAM_CAPTURE_IMPLICIT", "the default stream waits for a captured one"
                    )
            return self.context.default_stream
        return self.find(handle, Stream)

    def enqueue(self, handle, work):
        stream = self.stream(handle)
        if not stream.capture:
            return work(handle or 0)
        require(not stream.capture.invalid, "STREAM_CAPTURE_INVALIDATED", "an earlier call failed")
        stream.after |= {len(stream.capture.work)}
        stream.capture.work.append(work)

    def forbid_during_capture(self, action):
        for capture in {stream.capture for stream in self.all(Stream)} - {None}:
            own = capture.thread == threading.get_ident()
            if capture.mode == GLOBAL or (own and capture.mode == THREAD_LOCAL):
                capture.refuse("STREAM_CAPTURE_UNSUPPORTED", f"{action} during a capture")

    @entry_point(Out, c_uint)
    def cuStreamCreate(self, out, flags):
        require(flags in (0, NON_BLOCKING), "INVALID_VALUE", f"stream flags {flags}")
        out[0] = self.add(Stream(self.context, blocking=not flags))

    @entry_point(c_void_p, context=False)
    def cuStreamDestroy(self, handle):
        self.remove(handle, Stream)

    @entry_point(c_void_p)
    def cuStreamSynchronize(self, handle):
        if capture := self.stream(handle).capture:
            capture.refuse("STREAM_CAPTURE_UNSUPPORTED", "synchronising a captured stream")
        self.forbid_during_capture("synchronising")

    @entry_point(c_void_p)
    def cuStreamQuery(self, handle):
        self.cuStreamSynchronize(handle)

    @entry_point()
    def cuCtxSynchronize(self):
        for stream in self.all(Stream):
            if stream.capture and stream.context is self.context:
                stream.capture.refuse("STREAM_CAPTURE_UNSUPPORTED", "synchronising the context")

    @entry_point(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, handle, event_handle, flags):
        stream, event = self.stream(handle), self.find(event_handle, Event)
        if event.capture and event.capture.origin.capture is event.capture:
            if stream.capture not in (None, event.capture):
                stream.capture.refuse("STREAM_CAPTURE_MERGE", "the event is of another capture")
            require(stream is not self.context.default_stream, "STREAM_CAPTURE_IMPLICIT", "joining")
            stream.capture, stream.after = event.capture, stream.after | event.after
        elif stream.capture and event.seconds is not None:
            stream.capture.refuse("STREAM_CAPTURE_ISOLATION", "the event is outside the capture")

    @entry_point(Out, c_uint)
    def cuEventCreate(self, out, flags):
        out[0] = self.add(Event(self.context, timed=not flags & DISABLE_TIMING))

    @entry_point(c_void_p, context=False)
    def cuEventDestroy(self, handle):
        self.remove(handle, Event)

    @entry_point(c_void_p, c_void_p)
    def cuEventRecord(self, event_handle, handle):
        stream, event = self.stream(handle), self.find(event_handle, Event)
        require(event.context is stream.context, "INVALID_HANDLE", "an event of another context")
        event.capture, event.after = stream.capture, stream.after
        event.seconds = None if stream.capture else self.seconds

    @entry_point(c_void_p, context=False)
    def cuEventSynchronize(self, handle):
        if capture := self.find(handle, Event).capture:
            capture.refuse("CAPTURED_EVENT", "the event was recorded in a capture")
        self.forbid_during_capture("waiting for an event")

    @entry_point(c_void_p, context=False)
    def cuEventQuery(self, handle):
        self.cuEventSynchronize(handle)

    @entry_point(POINTER(c_float), c_void_p, c_void_p, context=False)
    def cuEventElapsedTime(self, milliseconds, *handles):
        start, end = events = [self.find(handle, Event) for handle in handles]
        usable = all(event.timed and event.seconds is not None for event in events)
        require(usable, "INVALID_HANDLE", "an event is untimed, or was not recorded")
        milliseconds[0] = 1000 * (end.seconds - start.seconds)

    @entry_point(c_void_p, c_int)
    def cuStreamBeginCapture(self, handle, mode):
        named = (handle or 0) > PER_THREAD_STREAM
        require(named, "STREAM_CAPTURE_UNSUPPORTED", "capturing the default stream")
        stream = self.stream(handle)
        require(not stream.capture, "ILLEGAL_STATE", "the stream is already being captured")
        stream.capture = Capture(stream, mode)

    @entry_point(c_void_p, Out)
    def cuStreamEndCapture(self, handle, out):
        origin = self.stream(handle)
        capture, reached = origin.capture, origin.after
        require(capture, "ILLEGAL_STATE", "the stream is not being captured")
        require(capture.origin is origin, "STREAM_CAPTURE_UNMATCHED", "it began on another stream")
        own = capture.mode == RELAXED or capture.thread == threading.get_ident()
        require(own, "STREAM_CAPTURE_WRONG_THREAD", "the capture began in another thread")
        for stream in self.all(Stream):
            if stream.capture is capture:
                stream.capture, stream.after = None, frozenset()
        out[0] = None
        require(not capture.invalid, "STREAM_CAPTURE_INVALIDATED", "an earlier call failed")
        require(len(reached) == len(capture.work), "STREAM_CAPTURE_UNJOINED", "unjoined work")
        out[0] = self.add(Graph(capture.work))

    @entry_point(c_void_p, POINTER(c_int))
    def cuStreamIsCapturing(self, handle, status):
        capture = self.stream(handle).capture
        status[0] = 1 + capture.invalid if capture else 0

    @entry_point(Out, c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, out, handle, flags):
        out[0] = self.add(GraphExec(self.find(handle, Graph).work))

    @entry_point(c_void_p, c_void_p)
    def cuGraphLaunch(self, graph, handle):
        for work in self.find(graph, GraphExec).work:
            self.enqueue(handle, work)

    @entry_point(c_void_p, context=False)
    def cuGraphDestroy(self, handle):
        self.remove(handle, Graph)

    @entry_point(c_void_p, context=False)
    def cuGraphExecDestroy(self, handle):
        self.remove(handle, GraphExec)
