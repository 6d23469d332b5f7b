//! An archive on threads of this process.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use verbus::{Context, Error, ErrorKind};
use verbus_archive::RunningArchive;

use crate::errors::failed;
use crate::history::addresses;
use crate::local::{Kind, Local, without_gil};
use crate::node::node_options;
use crate::waiting::Timeout;

/// Stores every stream on `address` in `folder`, on threads that never need the GIL. Its warnings
/// go to standard error.
///
/// It serves history and confirmations on `serve`, and fetches what it missed from `peers`, the
/// addresses on which other archives serve. The oldest segments are deleted beyond `keep_bytes` or
/// `keep_seconds`. `compression` is "none", "lz4" or "zstd". With `until_end`, it stops recording
/// once every publisher is done, and goes on serving. `private_data` and `accept` are as for Node.
#[pyclass(frozen, module = "verbus")]
pub struct Archive(Local<RunningArchive>);

/// What an archive has received since it was started. `lost` counts the messages in gaps.
#[pyclass(frozen, get_all, module = "verbus")]
pub struct Totals {
    messages: u64,
    bytes: u64,
    lost: u64,
}

#[pymethods]
impl Totals {
    fn __repr__(&self) -> String {
        let (messages, bytes, lost) = (self.messages, self.bytes, self.lost);
        format!("<Totals of {messages} messages: {bytes} bytes, {lost} lost>")
    }
}

#[pymethods]
impl Archive {
    #[new]
    #[pyo3(signature = (
        address, folder, *, serve=None, peers=None, keep_bytes=None, keep_seconds=None,
        compression="none", segment_bytes=None, until_end=false, private_data=None, accept=None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        py: Python<'_>,
        address: &str,
        folder: PathBuf,
        serve: Option<&str>,
        peers: Option<Bound<'_, PyAny>>,
        keep_bytes: Option<u64>,
        keep_seconds: Option<f64>,
        compression: &str,
        segment_bytes: Option<u64>,
        until_end: bool,
        private_data: Option<Bound<'_, PyAny>>,
        accept: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let mut archive = verbus_archive::Archive::new(folder)
            .compression(compression.parse().map_err(failed)?)
            .options(node_options(private_data, accept)?);
        if let Some(address) = serve {
            archive = archive.serve(address);
        }
        if let Some(peers) = peers {
            archive = archive.peers(addresses(&peers)?);
        }
        if let Some(bytes) = keep_bytes {
            archive = archive.keep_bytes(bytes);
        }
        if let Some(seconds) = keep_seconds {
            let cause = format!("`keep_seconds` is above 0, or None, not {seconds}");
            let invalid = |_| failed(Error::new(ErrorKind::Invalid, cause));
            archive = archive.keep_for(Timeout::new(keep_seconds).map_err(invalid)?.total);
        }
        if let Some(bytes) = segment_bytes {
            archive = archive.segment_bytes(bytes);
        }
        if until_end {
            archive = archive.until_end();
        }
        let running = without_gil(py, || archive.start(&Context::new()?, address));
        Ok(Self(Local::new(
            py,
            Kind::Archive,
            running.map_err(failed)?,
        )))
    }

    /// The address that it records, with the real port if it listens there.
    #[getter]
    fn address(&self) -> PyResult<String> {
        Ok(self.0.get()?.address().into())
    }

    /// The address on which it serves, with the real port.
    #[getter]
    fn served_address(&self) -> PyResult<Option<String>> {
        Ok(self.0.get()?.served_address().map(Into::into))
    }

    #[getter]
    fn totals(&self) -> PyResult<Totals> {
        let totals = self.0.get()?.totals();
        Ok(Totals {
            messages: totals.messages,
            bytes: totals.bytes,
            lost: totals.lost,
        })
    }

    /// Waits until it stops recording. Returns True once `until_end` is met and all is on disk, or
    /// False after `timeout` seconds. Raises the archive's failure: a full disk, say, or under
    /// `until_end` an interrupted stream.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let mut limit = Timeout::new(timeout)?;
        loop {
            py.check_signals()?;
            let (archive, slice) = (self.0.get()?, limit.next_slice());
            let has_stopped = without_gil(py, || archive.wait(slice)).map_err(failed)?;
            if has_stopped || slice.is_zero() {
                return Ok(has_stopped);
            }
        }
    }

    /// Syncs what it has and stops it. Raises its failure, if it has had one.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let archive = self.0.take()?;
        without_gil(py, || archive.map_or(Ok(()), RunningArchive::close)).map_err(failed)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_cause))]
    fn __exit__(&self, py: Python<'_>, _cause: &Bound<'_, PyTuple>) -> PyResult<()> {
        match self.0.is_inherited() {
            true => Ok(()),
            false => self.close(py),
        }
    }
}
