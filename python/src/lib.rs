//! The native half of the Python package. `verbus/_native.pyi` has its types.

mod accept;
mod archive;
mod buffer;
mod client;
mod confirmations;
mod doorbell;
mod errors;
mod future;
mod history;
mod items;
mod loan;
mod local;
mod node;
mod peekable;
mod posted;
mod publisher;
mod region;
mod remote;
mod rows;
mod server;
mod stats;
mod subscriber;
mod threads;
mod wait_set;
mod waiting;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

#[pymodule]
mod _native {
    use super::*;
    #[pymodule_export]
    use super::{
        archive::{Archive, Totals},
        client::Client,
        confirmations::Confirmations,
        doorbell::{Doorbell, wait_any},
        future::Future,
        items::{
            CaughtUp, Changed, End, Event, Gap, Interrupted, Message, Position, mirror_stream,
        },
        loan::Loan,
        node::Node,
        publisher::Publisher,
        region::{Region, Span},
        remote::{Exposure, Remote, token_size},
        server::{Request, Server},
        stats::{Peer, ProcessStats, Stats, host_stats},
        subscriber::{Messages, Subscriber},
        wait_set::WaitSet,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let disown = wrap_pyfunction!(threads::disown_inherited, module)?;
        let hooks = [("after_in_child", disown)].into_py_dict(module.py())?;
        let os = module.py().import("os")?;
        os.call_method("register_at_fork", (), Some(&hooks))?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
