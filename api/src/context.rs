//! Where nodes come from.

use std::sync::Arc;

use verbus_transport::endpoint::Hooks;
use verbus_transport::fork::Checked;
use verbus_transport::runtime::Runtime;

use crate::{Confirmations, Node, Peer, Result};

/// The process's handle to verbus: its devices and its one sleeping control thread.
///
/// It can be cloned and sent to other threads, and every context of a process shares the same
/// control thread. That thread takes the CPUs of whoever starts it, so make a context before you
/// pin.
///
/// A forked child makes a context of its own. A context or handle that it inherited panics if it
/// sends, receives or closes, and does nothing when it is dropped.
///
/// ```
/// let context = verbus::Context::new()?;
/// let worker = std::thread::spawn({
///     let context = context.clone();
///     move || context.node("shm://doc-context").map(|node| node.address())
/// });
/// assert_eq!(worker.join().unwrap()?, "shm://doc-context");
/// # Ok::<(), verbus::Error>(())
/// ```
#[derive(Clone)]
pub struct Context(pub(crate) Checked<Arc<Runtime>>);

impl Context {
    /// Starts the control thread, unless the process has one already.
    pub fn new() -> Result<Self> {
        Runtime::shared().map(|runtime| Self(runtime.into()))
    }

    /// Makes a node for this thread on `address`, such as `shm://prices` or
    /// `rdma://10.1.0.7:7000?slow=drop`. Of two values for one option, the last holds.
    ///
    /// Nothing listens or dials until the node makes an endpoint. A host name is looked up then, but
    /// a group's name now.
    pub fn node(&self, address: &str) -> Result<Node> {
        self.node_with(address, NodeOptions::new())
    }

    /// The same, with the settings that an address cannot hold.
    pub fn node_with(&self, address: &str, options: NodeOptions) -> Result<Node> {
        verbus_transport::endpoint::node::Node::open(&self.0, address, options.0).map(Node::new)
    }

    /// Lets this thread learn what is on disk at `copies` of these archives, each given by the
    /// address on which it serves history. It connects in the background, and again whenever it must.
    pub fn confirmations(
        &self,
        archives: impl IntoIterator<Item = impl Into<String>>,
        copies: usize,
    ) -> Result<Confirmations> {
        let addresses = Vec::from_iter(archives.into_iter().map(Into::into));
        Confirmations::new(self, &addresses, copies)
    }
}

/// Who may connect to a node, and what it shows when it connects to others.
///
/// ```
/// use std::time::Duration;
/// use verbus::{Context, NodeOptions};
///
/// let context = Context::new()?;
/// let picky = NodeOptions::new().accept(|_peer, desk| match desk {
///     b"equities" => Ok(()),
///     _ => Err("equities only".into()),
/// });
/// let gateway = context.node_with("tcp://127.0.0.1:0", picky)?;
/// let _server = gateway.server("orders")?;
///
/// let trader = context.node_with(&gateway.address(), NodeOptions::new().private_data("rates"))?;
/// let refusal = trader.client("orders")?.wait_for_server(Duration::from_secs(5)).unwrap_err();
/// assert!(refusal.to_string().contains("equities only"));
/// # Ok::<(), verbus::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct NodeOptions(Hooks);

impl NodeOptions {
    /// Accepts everyone, and shows nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks `hook` about each subscriber or client that dials this node, with its private data.
    /// The peer receives the reason for a refusal, and goes on redialling.
    ///
    /// The hook may run on one of verbus's threads. It must be quick, and must not call verbus.
    #[must_use]
    pub fn accept(
        self,
        hook: impl Fn(&Peer, &[u8]) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.accept_or_defer(move |peer, private_data| Some(hook(peer, private_data)))
    }

    /// The same for a hook that has its verdicts made elsewhere. `None` is no refusal: the peer
    /// dials again, as it does when nobody listens.
    #[must_use]
    pub fn accept_or_defer(
        mut self,
        hook: impl Fn(&Peer, &[u8]) -> Option<Result<(), String>> + Send + Sync + 'static,
    ) -> Self {
        self.0.accept = Some(Arc::new(hook));
        self
    }

    /// Shows up to 1,024 bytes to the accept hook of whoever this node dials. They are not encrypted.
    #[must_use]
    pub fn private_data(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.0.private_data = bytes.into();
        self
    }
}
