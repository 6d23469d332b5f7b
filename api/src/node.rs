//! One thread's use of one address.

use std::time::Duration;

use verbus_transport::endpoint::node;
use verbus_transport::fork::Checked;
use verbus_transport::session::reactor::Shared;

use crate::{
    Client, Codec, Doorbell, Error, ErrorKind, Event, History, LostSubscriber, Publisher, Relay,
    Result, Schema, Server, Signal, Stats, Subscriber, TypedPublisher, WaitSet,
};

/// Makes the publishers, subscribers, servers and clients of one address on one thread.
///
/// A thread can have many nodes. They share one receive queue and one completion queue for each
/// device, and any wait drives them all. Handles go on working after their node is dropped.
///
/// ```
/// use verbus::{Context, Event};
///
/// let node = Context::new()?.node("tcp://127.0.0.1:0")?;
/// let mut trades = node.publisher("trades")?;
/// assert!(!node.address().ends_with(":0")); // it listens, and has been given a port
///
/// let _feed = node.subscriber("trades")?;
/// trades.wait_for_subscribers(1, std::time::Duration::from_secs(5))?;
/// node.poll_events(|event| assert!(matches!(event, Event::PeerUp(_))));
///
/// trades.send(b"last")?;
/// assert_eq!(node.stats()[0].messages_sent, 1);
/// node.close()?;
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct Node(pub(crate) Checked<Shared<node::Node>>);

impl Node {
    pub(crate) fn new(inner: node::Node) -> Self {
        Self(Shared::new(inner).into())
    }

    /// The address without its options. Once the node listens, port 0 is replaced by the real one.
    pub fn address(&self) -> String {
        self.0.address().to_string()
    }

    /// The address to give to peers, which they can dial from any host. Ask once the node listens.
    ///
    /// A wildcard host is replaced by one of this host's addresses, which on RDMA is that of an
    /// active device. It prefers a network in `?allow=`, then the default route's interface, and
    /// takes loopback only if there is nothing else. The options that both ends must share follow:
    /// `listen`, `local`, `group`, `family`, `fallback` and `max_message`. A key never does.
    ///
    /// ```
    /// let node = verbus::Context::new()?.node("tcp://0.0.0.0:0?local=shm&wait=spin")?;
    /// let _server = node.server("halo")?;
    /// let address = node.advertised_address()?; // such as tcp://10.1.0.7:40123?local=shm
    /// assert!(address.ends_with("?local=shm") && !address.contains("0.0.0.0"));
    /// # Ok::<(), verbus::Error>(())
    /// ```
    pub fn advertised_address(&self) -> Result<String> {
        self.0.advertised_address()
    }

    /// The size in bytes of the largest message that it sends or accepts: `?max_message=`.
    pub fn max_message(&self) -> usize {
        self.0.address().options.max_message
    }

    /// The session that its publishers are a mirror of: `?mirror=`.
    pub fn mirror(&self) -> Option<String> {
        self.0.address().options.mirror.clone()
    }

    /// Gives a mirror's first message this number, as `?first=` does, for a program that learns it
    /// only after making the node. Call it before making a publisher.
    ///
    /// ```
    /// let node = verbus::Context::new()?.node("shm://doc-mirror?mirror=monday")?;
    /// node.set_first(1000)?;
    /// let position = node.publisher("trades")?.next_position();
    /// assert_eq!(position.stream, verbus::StreamId::of_mirror("monday"));
    /// assert_eq!(position.sequence, 1000);
    /// # Ok::<(), verbus::Error>(())
    /// ```
    pub fn set_first(&self, number: u64) -> Result<()> {
        self.0.mirror.set_first(number)
    }

    /// Makes a publisher of `topic`: words with dots between them, 255 bytes at most.
    ///
    /// The first one starts the node's stream and its listener. All of them share that stream, so
    /// their messages keep their order, and more cost little. Only [`Node::close`] ends it.
    /// Dropping the node and all its publishers interrupts it.
    pub fn publisher(&self, topic: &str) -> Result<Publisher> {
        Publisher::new(&self.0, topic, 0)
    }

    /// Makes a publisher whose messages are values of the schema's type.
    pub fn typed_publisher<T, C: Codec<T>>(
        &self,
        topic: &str,
        schema: Schema<T, C>,
    ) -> Result<TypedPublisher<T, C>> {
        Publisher::new(&self.0, topic, schema.id()).map(TypedPublisher::new)
    }

    /// Makes a publisher of bytes that are already encoded, under the
    /// [`Message::schema_id`](crate::Message::schema_id) that they came with. It is for programs
    /// that carry typed messages without knowing their types.
    pub fn publisher_with_schema_id(&self, topic: &str, schema_id: u32) -> Result<Publisher> {
        Publisher::new(&self.0, topic, schema_id)
    }

    /// Makes the node carry other streams in place of one of its own, until it is closed.
    pub fn relay(&self) -> Result<Relay> {
        let (inner, mode) = (self.0.relay(false)?, self.0.wait_mode());
        Ok(Relay::new(inner, mode))
    }

    /// The same for a set of streams that comes to an end, as a file's does. Even between two of
    /// them, no subscriber [is done](Subscriber::is_done) before the node is closed.
    pub fn finite_relay(&self) -> Result<Relay> {
        let (inner, mode) = (self.0.relay(true)?, self.0.wait_mode());
        Ok(Relay::new(inner, mode))
    }

    /// Makes a subscriber to the topics that fit `pattern`, in which `*` is one word and a final
    /// `>` is one or more. It connects in the background, and again whenever it must.
    pub fn subscriber(&self, pattern: &str) -> Result<Subscriber> {
        self.subscriber_of([pattern])
    }

    /// Makes one subscriber to the topics that fit any of `patterns`. Each message comes once.
    pub fn subscriber_of(
        &self,
        patterns: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Subscriber> {
        let inner = self
            .0
            .subscriber(patterns.into_iter().map(Into::into).collect())?;
        Ok(Subscriber {
            inner: Shared::new(inner).into(),
            mode: self.0.wait_mode(),
        })
    }

    /// Makes a subscriber that starts in the archives, goes on live, and fills its gaps from them.
    /// Each message comes once and in order, and [`Item::CaughtUp`](crate::Item::CaughtUp) follows
    /// the history.
    ///
    /// ```no_run
    /// use verbus::{History, Start};
    ///
    /// let start = std::fs::read_to_string("risk.position").map_or(Ok(Start::First), |it| it.parse())?;
    /// let node = verbus::Context::new()?.node("tcp://10.1.0.7:7000")?;
    /// let mut fills = node.subscriber_with(["fills.>"], &History::new(["tcp://10.1.0.8:7001"], start))?;
    /// fills.poll(64, |item| println!("{item:?}"));
    /// std::fs::write("risk.position", fills.checkpoint()?.to_string())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn subscriber_with(
        &self,
        patterns: impl IntoIterator<Item = impl Into<String>>,
        history: &History,
    ) -> Result<Subscriber> {
        let patterns = patterns.into_iter().map(Into::into).collect();
        Ok(Subscriber {
            inner: Shared::new(self.0.subscriber_with(patterns, history)?).into(),
            mode: self.0.wait_mode(),
        })
    }

    /// Makes a server of `service`, which is named like a topic. A node can have several.
    ///
    /// With `?lanes=N&lane=K` in the address it is one lane of N; [`Lanes`](crate::Lanes) starts
    /// them all.
    pub fn server(&self, service: &str) -> Result<Server> {
        Ok(Server {
            inner: Shared::new(self.0.server(service)?).into(),
            mode: self.0.wait_mode(),
        })
    }

    /// Makes a client of `service`. It connects to every lane in the background, and again
    /// whenever it must. With `?connect=lazy` it starts at its first request or wait for a server.
    pub fn client(&self, service: &str) -> Result<Client> {
        Ok(Client::new(self.0.client(service)?, self.0.wait_mode()))
    }

    /// Hands the events since the last call to `handle`, and returns how many. The latest 1,024
    /// are kept. Nothing depends on their being read: losses reach subscribers as [`Item`]s.
    ///
    /// [`Item`]: crate::Item
    pub fn poll_events(&self, mut handle: impl FnMut(Event)) -> usize {
        self.poll_events_while(|event| {
            handle(event);
            true
        })
    }

    /// As [`Node::poll_events`], but it ends once `handle` returns false. The rest stays queued.
    pub fn poll_events_while(&self, mut handle: impl FnMut(Event) -> bool) -> usize {
        self.0.reactor().drive();
        let mut count = 0;
        for event in std::iter::from_fn(|| self.0.next_event()).take(2048) {
            count += 1;
            if !handle(event) {
                break;
            }
        }
        count
    }

    /// The counters of the node's endpoints, each followed by those of the peers that it has now.
    /// [`host_stats`](crate::host_stats) reads the same from any process:
    ///
    /// ```
    /// let node = verbus::Context::new()?.node("shm://doc-stats")?;
    /// node.publisher("trades")?.send(b"100 ACME")?;
    ///
    /// let processes = verbus::host_stats(std::time::Duration::from_secs(5))?;
    /// let this_one = processes.iter().find(|process| process.pid == std::process::id());
    /// assert_eq!(this_one.unwrap().stats, node.stats());
    /// # Ok::<(), verbus::Error>(())
    /// ```
    pub fn stats(&self) -> Vec<Stats> {
        self.0.stats()
    }

    /// Under `?slow=block`, the subscribers that went without a goodbye and lack messages that were
    /// accepted, before or since. It can be asked after [`Node::close`] too.
    pub fn lost_subscribers(&self) -> Vec<LostSubscriber> {
        self.0.lost_subscribers()
    }

    /// Makes a flag with which any thread can end this thread's [`wait_any`](crate::wait_any).
    pub fn signal(&self) -> Signal {
        Signal(self.0.signal().into())
    }

    /// Makes an empty [`WaitSet`] for any of this thread's handles. It waits as this node's
    /// `?wait=` says.
    pub fn wait_set(&self) -> WaitSet {
        WaitSet::new(self.0.wait_set(), self.0.wait_mode())
    }

    /// The descriptor on which another event loop waits for this thread's handles.
    pub fn doorbell(&self) -> Result<Doorbell> {
        Ok(Doorbell(self.0.reactor().doorbell()?.into()))
    }

    /// Waits until everything that the publishers accepted has reached every subscriber's host,
    /// and so would be delivered even if this process died. On shared memory that is at once.
    /// It waits likewise for the replies that the node's servers have accepted.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        let started = std::time::Instant::now();
        if self
            .0
            .stream()
            .map_or(Ok(true), |stream| stream.flush(timeout))?
        {
            return (self.0).flush_replies(timeout.saturating_sub(started.elapsed()));
        }
        let message = format!(
            "{}: timed out after {timeout:?}: a subscriber is behind",
            self.address()
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Ends the stream: delivers what was accepted, then [`Item::End`](crate::Item::End). The
    /// node's publishers are closed, and a new one starts a new stream. Its other handles go on.
    /// It also delivers the replies that its servers have accepted, or fails.
    ///
    /// It fails, naming them, if subscribers take nothing for `?linger=` (5 s). They then see
    /// the stream interrupted. With `?listen=subscriber`, it also waits until the subscriber's
    /// application has had every message.
    pub fn close(&self) -> Result<()> {
        self.0.close(true)
    }

    /// Like [`Node::close`], for a publisher that could not finish: subscribers get what was
    /// accepted, then [`Item::Interrupted`](crate::Item::Interrupted). Dropping the node and its
    /// publishers does this too, but can only print a failure to standard error.
    pub fn abort(&self) -> Result<()> {
        self.0.close(false)
    }
}
