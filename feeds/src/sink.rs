//! Where a source's messages go.

/// A sink's request to stop reading. The sink keeps the reason.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("stopped")]
pub struct Stop;

/// The time of a message that has none.
pub const NO_TIME: u64 = u64::MAX;

/// Whether to go on.
pub type Flow<T = ()> = Result<T, Stop>;

/// A sink's own number for a topic.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TopicId(pub u32);

/// Takes a feed's messages and gaps, in order.
pub trait Sink {
    /// Names a topic before its first message. `schema` is 0 for plain bytes. A source may name
    /// one topic several times, but never once for each message.
    fn topic(&mut self, name: &str, schema: u32) -> Flow<TopicId>;

    /// Takes a message. `time` is in nanoseconds from any origin, and may step back. Until the
    /// source knows one it is [`NO_TIME`].
    fn message(&mut self, topic: TopicId, time: u64, bytes: &[u8]) -> Flow;

    /// Learns that the feed lacks `count` messages here.
    fn gap(&mut self, count: u64) -> Flow;

    /// Learns that the source is about to read its file, which may block.
    fn before_read(&mut self) -> Flow {
        Ok(())
    }
}
