//! Room for the bytes of last values: memory up to a limit, and then a file. Each start fills that
//! file anew from the state file, so it is never synced.

use std::io::Write;
use std::sync::Arc;

use foldhash::HashMap;
use verbus::Result;

use super::disk::{Access, Appender, Disk, DiskFile};

const NAME: &str = "archive.last";
const MEMORY_MAX: usize = 32 << 20;
/// Values up to this size always stay in memory, where their topics take more.
const SMALL_LEN: usize = 128;

#[derive(Debug)]
pub enum Bytes {
    Memory(Vec<u8>),
    /// Its slot is the next power of two long.
    File {
        offset: u64,
        len: usize,
    },
}

impl Default for Bytes {
    fn default() -> Self {
        Self::Memory(Vec::new())
    }
}

#[derive(Default)]
pub struct Room {
    memory: usize,
    file: Option<Arc<dyn DiskFile>>,
    end: u64,
    /// The offsets of free slots, by their size.
    free: HashMap<usize, Vec<u64>>,
}

impl Room {
    /// Replaces `value`, which stays as it was after a failure.
    pub fn set(&mut self, disk: &dyn Disk, value: &mut Bytes, bytes: &[u8]) -> Result<()> {
        let len = bytes.len();
        if let Bytes::Memory(old) = value
            && (len..=2 * len + 256).contains(&old.capacity())
        {
            old.clear();
            old.extend_from_slice(bytes);
            return Ok(());
        }
        let new = if len <= SMALL_LEN || self.memory + len <= MEMORY_MAX {
            let bytes = bytes.to_vec();
            self.memory += bytes.capacity();
            Bytes::Memory(bytes)
        } else {
            (self.write(disk, bytes)).map_err(|cause| disk.error(NAME, "write", cause))?
        };
        match std::mem::replace(value, new) {
            Bytes::Memory(old) => self.memory -= old.capacity(),
            Bytes::File { offset, len } => {
                (self.free.entry(len.next_power_of_two()).or_default()).push(offset)
            }
        }
        Ok(())
    }

    fn write(&mut self, disk: &dyn Disk, bytes: &[u8]) -> std::io::Result<Bytes> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(disk.open(NAME, Access::Write)?),
        };
        let (len, slot_len) = (bytes.len(), bytes.len().next_power_of_two());
        let offset = self.free.get_mut(&slot_len).and_then(Vec::pop);
        let offset = offset.unwrap_or(self.end);
        self.end = self.end.max(offset + slot_len as u64);
        Appender(Arc::clone(file), offset).write_all(bytes)?;
        Ok(Bytes::File { offset, len })
    }

    pub fn read<'a>(
        &self,
        disk: &dyn Disk,
        value: &'a Bytes,
        buffer: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        match value {
            Bytes::Memory(bytes) => Ok(bytes),
            Bytes::File { offset, len } => {
                let file = self.file.as_ref().expect("the value was written to it");
                buffer.resize(*len, 0);
                let read = file.read_exact_at(buffer, *offset);
                read.map_err(|cause| disk.error(NAME, "read", cause))?;
                Ok(buffer)
            }
        }
    }
}
