//! Which topic a message goes on.

use std::fmt::Write;

use foldhash::HashMap;

use crate::{Flow, Sink, TopicId, field, itch};

/// A symbol as one word of a topic, or `None` if it is blank.
///
/// Padding goes, and a dot becomes `_`. What a pattern could not name, or would make two symbols
/// alike, becomes `%` and two hex digits. No symbol's word starts with `_`.
///
/// ```
/// use verbus_feeds::symbol_word;
///
/// assert_eq!(symbol_word(b"BRK.A   ").unwrap(), "BRK_A");
/// assert_eq!(symbol_word(b"AB C*").unwrap(), "AB%20C%2A");
/// assert_eq!(symbol_word(b".13_%").unwrap(), "%2E13%5F%25");
/// assert_eq!(symbol_word(b"        "), None);
/// ```
pub fn symbol_word(symbol: &[u8]) -> Option<String> {
    let last = symbol.iter().rposition(|byte| !matches!(byte, b' ' | 0))?;
    let mut word = String::new();
    for &byte in &symbol[..=last] {
        match byte {
            b'.' if !word.is_empty() => word.push('_'),
            _ if byte.is_ascii_graphic() && !b"._%*>".contains(&byte) => word.push(byte.into()),
            _ => _ = write!(word, "%{byte:02X}"),
        }
    }
    Some(word)
}

/// A value for each pair of topic and schema, found without allocating.
#[derive(Debug)]
pub struct TopicMap<T>(HashMap<Box<str>, Vec<(u32, T)>>);

impl<T> Default for TopicMap<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T: Copy> TopicMap<T> {
    /// The topic's value, which `make` gives the first time.
    #[inline]
    pub fn get_or_make<E>(
        &mut self,
        name: &str,
        schema: u32,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let known = self
            .0
            .get(name)
            .into_iter()
            .flatten()
            .find(|it| it.0 == schema);
        if let Some((_, value)) = known {
            return Ok(*value);
        }
        let value = make()?;
        self.0.entry(name.into()).or_default().push((schema, value));
        Ok(value)
    }
}

/// The topic of each ITCH stock locate, as the feed's directory messages give it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Directory(Vec<Option<TopicId>>);

impl Directory {
    #[inline]
    pub fn topic(&mut self, message: &[u8], sink: &mut impl Sink) -> Flow<TopicId> {
        match self.0.get(usize::from(itch::locate(message))) {
            Some(Some(topic)) if message.first() != Some(&b'R') => Ok(*topic),
            _ => self.learn(message, sink),
        }
    }

    #[cold]
    fn learn(&mut self, message: &[u8], sink: &mut impl Sink) -> Flow<TopicId> {
        let locate = usize::from(itch::locate(message));
        self.0.resize(self.0.len().max(locate + 1), None);
        let symbol = message.get(itch::HEADER_LEN..itch::HEADER_LEN + 8);
        let word = symbol.filter(|_| message[0] == b'R').and_then(symbol_word);
        let name = match (locate, word, self.0[locate]) {
            (0, ..) => "itch._market".into(),
            (_, Some(word), _) => format!("itch.{word}"),
            (_, None, Some(topic)) => return Ok(topic),
            (_, None, None) => format!("itch._{locate}"),
        };
        Ok(*self.0[locate].insert(sink.topic(&name, 0)?))
    }
}

/// The topics of one MoldUDP64 session, whose packets do not say what they carry.
#[derive(Debug, Clone, Default)]
pub(crate) struct MoldTopics {
    directory: Directory,
    /// Rises with each message that reads as ITCH 5.0, and falls with each that does not.
    likeness: i32,
    other: Option<TopicId>,
}

impl MoldTopics {
    /// The topic, and whether the message is one of an ITCH feed that we do not know.
    pub fn topic(
        &mut self,
        session: &[u8],
        message: &[u8],
        sink: &mut impl Sink,
    ) -> Flow<(TopicId, bool)> {
        let vote = if itch::is_plausible(message) { 1 } else { -1 };
        self.likeness = (self.likeness + vote).clamp(-16, 1024);
        if self.likeness >= 0 {
            return Ok((
                self.directory.topic(message, sink)?,
                !itch::is_known(message),
            ));
        }
        if let Some(topic) = self.other {
            return Ok((topic, false));
        }
        let word = symbol_word(session.trim_ascii_start());
        let name = format!("mold.{}", word.as_deref().unwrap_or("_session"));
        Ok((*self.other.insert(sink.topic(&name, 0)?), false))
    }
}

/// The topics of IEX's TOPS and DEEP.
#[derive(Debug, Default)]
pub(crate) struct IexTopics(HashMap<[u8; 8], TopicId>);

impl IexTopics {
    /// The types that have a symbol. It follows the type, one byte of flags and the time.
    const WITH_SYMBOL: &[u8] = b"DHIOPEQTXBA85";
    const SYMBOL_AT: usize = 10;

    /// The topic, and whether the message is one that we do not know.
    pub fn topic(&mut self, message: &[u8], sink: &mut impl Sink) -> Flow<(TopicId, bool)> {
        let has_symbol =
            message.len() >= Self::SYMBOL_AT + 8 && Self::WITH_SYMBOL.contains(&message[0]);
        let symbol = if has_symbol {
            field(message, Self::SYMBOL_AT)
        } else {
            [b' '; 8]
        };
        let is_unknown = !has_symbol && message.first() != Some(&b'S');
        if let Some(topic) = self.0.get(&symbol) {
            return Ok((*topic, is_unknown));
        }
        let word = symbol_word(&symbol);
        let topic = sink.topic(&format!("iex.{}", word.as_deref().unwrap_or("_market")), 0)?;
        self.0.insert(symbol, topic);
        Ok((topic, is_unknown))
    }
}
