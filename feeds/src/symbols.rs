//! A day's ITCH directory, from a file.

use std::io::Read;
use std::path::Path;

use foldhash::HashMap;

use crate::{Counts, Error, File, Flow, Options, Sink, Stop, TopicId, itch};

/// A table of every locate, with many columns, is far smaller.
const TEXT_LEN_MAX: u64 = 64 << 20;

/// The symbol of each stock locate.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Symbols(HashMap<u16, [u8; 8]>);

impl Symbols {
    /// Reads a table of locates and symbols, or takes them from an ITCH file, capture or recording.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::Io(format!("cannot read {}: {cause}", path.display()));
        let invalid = |cause| Error::Invalid(format!("{}: {cause}", path.display()));
        let mut file = std::fs::File::open(path).map_err(failed)?;
        let mut start = Vec::new();
        (&file).take(512).read_to_end(&mut start).map_err(failed)?;
        let is_utf16 = start.starts_with(b"\xff\xfe") || start.starts_with(b"\xfe\xff");
        if is_utf16 {
            return Err(invalid("it is UTF-16; save it as UTF-8".into()));
        }
        let is_text = !start.contains(&0) && !crate::compression::is_compressed(&start);
        let symbols = if is_text {
            let read = (&file).take(TEXT_LEN_MAX).read_to_end(&mut start);
            read.map_err(failed)?;
            Self::parse(&String::from_utf8_lossy(&start)).map_err(invalid)?
        } else {
            let mut found = Found::default();
            let outcome = File::open(start.chain(&mut file)).and_then(|file| {
                file.read(&Options::default(), &mut found, &mut Counts::default())
            });
            match outcome {
                // It may be the start of a file, or still being written.
                Ok(()) | Err(Error::Stopped(_)) => {}
                Err(Error::Broken { .. }) if !found.symbols.0.is_empty() => {}
                Err(cause) => return Err(invalid(cause.to_string())),
            }
            found.symbols
        };
        match symbols.0.is_empty() {
            true => Err(invalid(
                "it names no symbol; expected lines such as `13,AAPL`, or ITCH 5.0".into(),
            )),
            false => Ok(symbols),
        }
    }

    /// Reads lines of a locate and a symbol, in either order. With more columns, a header must name those two.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut symbols, mut columns) = (HashMap::default(), None);
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
            let cells = cells(line);
            let filled: Vec<_> = cells.iter().copied().filter(|it| !it.is_empty()).collect();
            if filled.first().is_none_or(|first| is_comment(first)) {
                continue;
            }
            if let Some(named) = header(&cells) {
                columns = Some(named);
                continue;
            }
            let cell = |at: usize| cells.get(at).copied().unwrap_or_default();
            let entry = match (columns, &filled[..]) {
                (Some((locate, symbol)), _) => entry(cell(locate), cell(symbol)),
                (None, [one, two]) => match (entry(one, two), entry(two, one)) {
                    (Some(_), Some(_)) => None,
                    (one, other) => one.or(other),
                },
                (None, _) => None,
            };
            let Some((locate, symbol)) = entry else {
                // A title may stand above the header.
                if columns.is_none()
                    && symbols.is_empty()
                    && text
                        .split(['\n', '\r'])
                        .skip(number)
                        .take(8)
                        .any(|it| header(&self::cells(it)).is_some())
                {
                    continue;
                }
                return Err(format!(
                    "line {number}: expected a locate from 1 to 65535 and a symbol of up to 8 characters, such as `13,AAPL`, but found {line:?}; with other columns, name these two `locate` and `symbol` in a header"
                ));
            };
            if symbols
                .insert(locate, symbol)
                .is_some_and(|old| old != symbol)
            {
                return Err(format!(
                    "line {number}: locate {locate} already has another symbol; give one day's directory"
                ));
            }
        }
        Ok(Self(symbols))
    }

    pub(crate) fn get(&self, locate: u16) -> Option<[u8; 8]> {
        self.0.get(&locate).copied().filter(|_| locate != 0)
    }
}

/// A spreadsheet's errors, such as `#N/A` and `#REF!`, are no comments.
fn is_comment(cell: &str) -> bool {
    cell.starts_with('#') && !(cell == "#N/A" || cell.ends_with(['!', '?']) && !cell.contains(' '))
}

fn cells(line: &str) -> Vec<&str> {
    let is_padding = |it: char| it.is_whitespace() || it == '"';
    match line.chars().find(|it| ",;|\t".contains(*it)) {
        Some(separator) => {
            let mut is_quoted = false;
            let cells = line.split(|it| {
                is_quoted ^= it == '"';
                it == separator && !is_quoted
            });
            cells.map(|cell| cell.trim_matches(is_padding)).collect()
        }
        None => line
            .split_whitespace()
            .map(|cell| cell.trim_matches(is_padding))
            .collect(),
    }
}

/// The columns of the locate and of the symbol, if the cells name both.
fn header(cells: &[&str]) -> Option<(usize, usize)> {
    let names: Vec<_> = cells.iter().map(|cell| cell.to_lowercase()).collect();
    let locate = names.iter().position(|name| name.contains("locate"))?;
    let is_symbol = |name: &String| ["symbol", "stock", "ticker"].contains(&&**name);
    let exact = names.iter().position(is_symbol);
    let symbol = exact.or_else(|| names.iter().position(|name| name.contains("symbol")))?;
    (symbol != locate).then_some((locate, symbol))
}

fn entry(locate: &str, symbol: &str) -> Option<(u16, [u8; 8])> {
    // A data frame may have made it a float.
    let locate = locate
        .strip_suffix(".0")
        .unwrap_or(locate)
        .parse()
        .ok()
        .filter(|it| *it != 0)?;
    let is_symbol = !symbol.is_empty() && symbol.bytes().all(|it| matches!(it, b' '..=b'~'));
    // ITCH's symbols are in capitals.
    let padded = format!("{:<8}", symbol.to_ascii_uppercase());
    Some((
        locate,
        padded.as_bytes().try_into().ok().filter(|_| is_symbol)?,
    ))
}

/// Collects the symbols that messages carry.
#[derive(Default)]
struct Found {
    symbols: Symbols,
    has_directory: bool,
    since_directory: u32,
}

impl Sink for Found {
    fn topic(&mut self, _name: &str, _schema: u32) -> Flow<TopicId> {
        Ok(TopicId(0))
    }

    fn message(&mut self, _topic: TopicId, _time: u64, bytes: &[u8]) -> Flow {
        /// The directory comes before the orders, so a whole day need not be read.
        const ENOUGH: u32 = 1_000_000;

        if let Some(symbol) = itch::symbol(bytes).filter(|_| itch::is_plausible(bytes)) {
            self.symbols.0.insert(itch::locate(bytes), symbol);
        }
        let is_directory = bytes.first() == Some(&b'R');
        self.has_directory |= is_directory;
        self.since_directory += u32::from(self.has_directory);
        if is_directory {
            self.since_directory = 0;
        }
        (self.since_directory < ENOUGH).then_some(()).ok_or(Stop)
    }

    fn gap(&mut self, _count: u64) -> Flow {
        Ok(())
    }
}
