//! Tokens, get and put.

use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use verbus::{Access, Token, Transfer};

use crate::buffer::with_buffer;
use crate::errors::failed;
use crate::local::{Kind, Local, copying, without_gil};
use crate::region::Span;
use crate::waiting::Timeout;

/// A token, a region or a span, and an offset into what the token names.
type Part<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>, usize);

fn token_of(bytes: &Bound<'_, PyAny>) -> PyResult<Token> {
    with_buffer(bytes, |it| Token::from_bytes(it.bytes()).map_err(failed))
}

/// The size in bytes of what a token names.
#[pyfunction]
pub fn token_size(token: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(token_of(token)?.len())
}

/// One end of a connection between a client and a server, for get and put. Those of one connection
/// share its completions. Transfers are not ordered, among themselves or with messages.
#[pyclass(frozen, module = "verbus")]
pub struct Remote(pub Local<verbus::Remote>);

impl Remote {
    pub fn new(py: Python<'_>, remote: verbus::Remote) -> Self {
        Self(Local::new(py, Kind::Remote, remote))
    }
}

#[pymethods]
impl Remote {
    /// Lets the peer get from a region or a span with "r", put into it with "w", or both with "rw".
    /// Keep the result: the token is revoked when that is collected.
    #[pyo3(signature = (memory, access="r"))]
    fn expose(&self, memory: &Bound<'_, PyAny>, access: &str) -> PyResult<Exposure> {
        let (py, span, remote) = (memory.py(), Span::of(memory)?, self.0.get()?);
        let access = match access {
            "r" => Access::Read,
            "w" => Access::Write,
            "rw" => Access::ReadWrite,
            other => {
                let cause = format!("access is \"r\", \"w\" or \"rw\", not {other:?}");
                return Err(PyValueError::new_err(cause));
            }
        };
        // A device may register the memory now.
        let exposure = match access {
            Access::Read => (span.to_read()).map(|it| without_gil(py, || remote.expose(it))),
            _ => (span.to_write()).map(|it| without_gil(py, || remote.expose_mut(it, access))),
        };
        let exposure = exposure?.map_err(failed)?;
        Ok(Exposure {
            token: PyBytes::new(py, &exposure.token().to_bytes()).unbind(),
            handle: Local::new(py, Kind::Exposure, exposure),
        })
    }

    /// Fills a region or a span from `offset` bytes into what `token` names, and waits for that.
    /// After `timeout` seconds it raises TimedOutError, and the memory stays in use until it ends.
    #[pyo3(signature = (token, memory, offset=0, timeout=None))]
    fn get<'py>(
        &self,
        token: Bound<'py, PyAny>,
        memory: Bound<'py, PyAny>,
        offset: usize,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let (py, _) = (token.py(), Timeout::new(timeout)?);
        let id = self.start(py, vec![(token, memory, offset)], Vec::new())?;
        self.wait_for(py, id, timeout)
    }

    /// The same from a region or a span to the peer's memory.
    #[pyo3(signature = (token, memory, offset=0, timeout=None))]
    fn put<'py>(
        &self,
        token: Bound<'py, PyAny>,
        memory: Bound<'py, PyAny>,
        offset: usize,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let (py, _) = (token.py(), Timeout::new(timeout)?);
        let id = self.start(py, Vec::new(), vec![(token, memory, offset)])?;
        self.wait_for(py, id, timeout)
    }

    /// Starts a batch, all of it or none, and returns the id of its one completion. Each transfer is
    /// `(token, memory, offset)`.
    #[pyo3(signature = (*, gets=Vec::new(), puts=Vec::new()), text_signature = "($self, *, gets=(), puts=())")]
    fn start(&self, py: Python<'_>, gets: Vec<Part<'_>>, puts: Vec<Part<'_>>) -> PyResult<u64> {
        let (mut transfers, mut len) = (Vec::new(), 0_usize);
        for (index, (token, memory, offset)) in gets.iter().chain(&puts).enumerate() {
            let (token, span) = (token_of(token)?, Span::of(memory)?);
            len = len.saturating_add(span.size);
            transfers.push(match index < gets.len() {
                true => Transfer::get(token, *offset, span.to_write()?),
                false => span.to_put(token, *offset)?,
            });
        }
        let remote = self.0.get()?;
        let id = copying(py, len, || remote.batch(transfers));
        id.map(Into::into).map_err(failed)
    }

    /// Waits for the completion of what `start` began, and raises its first error. After `timeout`
    /// seconds it raises TimedOutError, and can be called again.
    #[pyo3(signature = (id, timeout=None))]
    fn wait_for(&self, py: Python<'_>, id: u64, timeout: Option<f64>) -> PyResult<()> {
        Timeout::new(timeout)?.in_slices(py, &self.0, |it, slice| it.wait_for(id.into(), slice))
    }

    /// Waits for a completion, and returns all that there are: each id with its error or None. The
    /// result is empty after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn completions<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Vec<(u64, Option<Py<PyBaseException>>)>> {
        let ended = Timeout::new(timeout)?.retry(py, &self.0, |remote| {
            let mut ended = Vec::new();
            without_gil(py, || {
                remote.poll(usize::MAX, |id, end| ended.push((id, end)))
            });
            Ok((!ended.is_empty()).then_some(ended))
        })?;
        let error = |cause| failed(cause).into_value(py);
        let ended = ended.into_iter().flatten();
        Ok(Vec::from_iter(
            ended.map(|(id, end)| (id.into(), end.err().map(error))),
        ))
    }

    /// Whether the connection is still up.
    #[getter]
    fn is_connected(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_connected())
    }
}

/// Memory that one peer may get from or put into. Leaving `with` revokes it.
#[pyclass(frozen, module = "verbus")]
pub struct Exposure {
    handle: Local<verbus::Exposure>,
    /// To send to that peer, in any message.
    #[pyo3(get)]
    token: Py<PyBytes>,
}

#[pymethods]
impl Exposure {
    /// Ends the token. Never waits: the peer has lost its access once the region is free.
    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.close(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_cause))]
    fn __exit__(&self, py: Python<'_>, _cause: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.handle.exit(py)
    }
}
