//! What subscribers and nodes hand over. Each owns its bytes, so no view can outlive them.

use compact_str::CompactString;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyo3::{IntoPyObjectExt, ffi};
use verbus::{Item, StreamId};

use crate::buffer::{export, to_bytes};
use crate::errors::{failed, raise};
use crate::posted::Posted;
use crate::region::Span;

pub fn stream_id(stream: u64) -> PyResult<StreamId> {
    StreamId::new(stream).ok_or_else(|| raise("InvalidError", "no stream is 0"))
}

/// Identifies one message, even after a bridge has forwarded it.
#[pyclass(frozen, eq, hash, module = "verbus")]
#[derive(PartialEq, Eq, Hash)]
pub struct Position(pub verbus::Position);

#[pymethods]
impl Position {
    #[new]
    fn new(stream: u64, sequence: u64) -> PyResult<Self> {
        let stream = stream_id(stream)?;
        Ok(Self(verbus::Position { stream, sequence }))
    }

    /// Reads what `str` gives: a stream's 16 hex digits, a colon and a number.
    #[staticmethod]
    fn parse(text: &str) -> PyResult<Self> {
        text.parse().map(Self).map_err(failed)
    }

    #[getter]
    fn stream(&self) -> u64 {
        self.0.stream.get()
    }

    #[getter]
    fn sequence(&self) -> u64 {
        self.0.sequence
    }

    fn __getnewargs__(&self) -> (u64, u64) {
        (self.stream(), self.sequence())
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Position {}>", self.0)
    }
}

/// The stream that every publisher with `?mirror=SESSION` sends.
#[pyfunction]
pub fn mirror_stream(session: &str) -> u64 {
    StreamId::of_mirror(session).get()
}

/// A published message. It has the buffer protocol.
#[pyclass(frozen, module = "verbus")]
pub struct Message {
    #[pyo3(get)]
    data: Py<PyBytes>,
    /// It becomes a Python string only for a program that asks.
    topic: CompactString,
    #[pyo3(get)]
    sequence: u64,
    #[pyo3(get)]
    stream: u64,
    /// 0 if it has no stamp.
    sent_at_ns: u64,
    /// Where the rest went, if in memory that was posted. `data` is then only the header.
    #[pyo3(get)]
    placed: Option<Py<Span>>,
}

#[pymethods]
impl Message {
    /// When it was sent, as its publisher's `time.time_ns()`, if that has `?stamp=on`.
    #[getter]
    fn sent_at_ns(&self) -> Option<u64> {
        Some(self.sent_at_ns).filter(|it| *it != 0)
    }

    #[getter]
    fn topic(&self) -> &str {
        &self.topic
    }

    #[getter]
    fn position(&self) -> PyResult<Position> {
        Position::new(self.stream, self.sequence)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: i32,
    ) -> PyResult<()> {
        // SAFETY: Python's own `view`.
        unsafe { export(this.get().data.bind(this.py()), view, flags) }
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let (topic, len) = (&self.topic, self.data.as_bytes(py).len());
        format!("<Message {} on {topic}: {len} bytes>", self.sequence)
    }
}

/// Messages that will never arrive.
#[pyclass(frozen, get_all, module = "verbus")]
pub struct Gap {
    pub stream: u64,
    first: u64,
    pub count: u64,
}

#[pymethods]
impl Gap {
    fn __repr__(&self) -> String {
        format!("<Gap of {} messages from {}>", self.count, self.first)
    }
}

/// The publisher ended the stream.
#[pyclass(frozen, get_all, module = "verbus")]
pub struct End {
    stream: u64,
}

/// The publisher was lost, or stopped without closing.
#[pyclass(frozen, get_all, module = "verbus")]
pub struct Interrupted {
    pub stream: u64,
}

/// Every `add` and `remove` so far holds from this position on.
#[pyclass(frozen, module = "verbus")]
pub struct Changed(verbus::Position);

#[pymethods]
impl Changed {
    #[getter]
    fn stream(&self) -> u64 {
        self.0.stream.get()
    }

    #[getter]
    fn position(&self) -> Position {
        Position(self.0)
    }

    fn __repr__(&self) -> String {
        format!("<Changed from {}>", self.0)
    }
}

/// History is over, and what follows is live. Only a subscriber with archives gets it.
#[pyclass(frozen, module = "verbus")]
pub struct CaughtUp;

#[inline(always)]
pub fn to_python<'py>(
    py: Python<'py>,
    item: Item<'_>,
    posted: &mut Posted,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let object = match item {
        Item::Message(message) => Message {
            data: to_bytes(py, message.bytes())?,
            topic: message.topic().into(),
            sequence: message.sequence(),
            stream: message.stream().get(),
            sent_at_ns: message.sent_at_ns().unwrap_or(0),
            placed: posted.take(py, message.bytes().len(), message.placed())?,
        }
        .into_bound_py_any(py),
        Item::Gap(gap) => Gap {
            stream: gap.stream.get(),
            first: gap.first,
            count: gap.count,
        }
        .into_bound_py_any(py),
        Item::End(id) => End { stream: id.get() }.into_bound_py_any(py),
        Item::Interrupted(id) => Interrupted { stream: id.get() }.into_bound_py_any(py),
        Item::Changed(from) => Changed(from).into_bound_py_any(py),
        Item::CaughtUp => CaughtUp.into_bound_py_any(py),
        _ => return Ok(None),
    };
    object.map(Some)
}

/// Something that happened to a node's connections.
#[pyclass(frozen, get_all, module = "verbus")]
pub struct Event {
    kind: &'static str,
    text: String,
    peer: Option<String>,
    /// The peer's `?name=`.
    peer_name: Option<String>,
    /// The stream that it is about.
    stream: Option<u64>,
    /// The messages that a lost subscriber lacks or a slow peer is behind, the mirrors that are left,
    /// or the events discarded.
    count: u64,
}

#[pymethods]
impl Event {
    fn __repr__(&self) -> String {
        format!("<Event {}: {}>", self.kind, self.text)
    }
}

impl From<verbus::Event> for Event {
    fn from(event: verbus::Event) -> Self {
        use verbus::Event::*;
        let (kind, peer, stream, count) = match &event {
            PeerUp(peer) => ("peer_up", Some(peer), peer.stream, 0),
            PeerDown { peer, .. } => ("peer_down", Some(peer), peer.stream, 0),
            SlowPeer { peer, lag, .. } => ("slow_peer", Some(peer), None, *lag),
            SubscriberLost {
                peer, undelivered, ..
            } => ("subscriber_lost", Some(peer), None, *undelivered),
            StreamEnded(stream) => ("stream_ended", None, Some(*stream), 0),
            Restarted { stream, .. } => ("restarted", None, Some(*stream), 0),
            MirrorLost { stream, left, .. } => ("mirror_lost", None, Some(*stream), *left as u64),
            MirrorConflict { stream, .. } => ("mirror_conflict", None, Some(*stream), 0),
            Joined { .. } => ("joined", None, None, 0),
            Warning(_) => ("warning", None, None, 0),
            Overflow(count) => ("overflow", None, None, *count),
            _ => ("other", None, None, 0),
        };
        Self {
            kind,
            count,
            stream: stream.map(StreamId::get),
            text: event.to_string(),
            peer: peer.map(|peer| peer.remote.clone()),
            peer_name: peer.and_then(|peer| peer.name.clone()),
        }
    }
}
