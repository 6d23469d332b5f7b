//! The Unix sockets through which peers connect, and their names in the discovery directory.

use std::fs::{File, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::DiscoveryDir;
use super::credentials::{FIX, credentials};
use crate::error::{Error, ErrorKind, Result};
use crate::fork;
use crate::util::{log, random_id};

/// A socket that is not yet listening has this prefix, so that nobody dials it.
const PENDING_PREFIX: &str = "@new.";

/// A handshake message comes with a ring's three files, an eventfd and a ready bitmap, at most.
const FILES_MAX: usize = 5;
const MESSAGE_LEN_MAX: usize = 4096;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn new_socket() -> rustix::io::Result<OwnedFd> {
    fork::descriptor(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

/// A listening socket, and its entry in the directory.
pub(crate) struct LocalListener {
    socket: OwnedFd,
    directory: Arc<DiscoveryDir>,
    /// Ends in a random number. No other listener ever has it, so anyone may remove a dead one.
    name: String,
}

impl LocalListener {
    /// Listens under the name that `prefix` and a random `id` make, and clears away the dead.
    pub fn open(directory: &Arc<DiscoveryDir>, prefix: &str, id: u64) -> Result<Self> {
        directory.sweep();
        Self::open_as(directory, &format!("{prefix}{id:016x}"))
    }

    /// Listens under `name`.
    pub fn open_as(directory: &Arc<DiscoveryDir>, name: &str) -> Result<Self> {
        let attempt = || {
            let (socket, name) = (new_socket()?, name.to_owned());
            let pending = directory.entry(&format!("{PENDING_PREFIX}{:016x}", random_id()));
            net::bind(&socket, &SocketAddrUnix::new(&pending)?)?;
            restrict(&pending, directory.trusted.group)?;
            net::listen(&socket, 4096)?;
            std::fs::rename(&pending, directory.entry(&name))?;
            io::Result::Ok(Self {
                socket,
                directory: Arc::clone(directory),
                name,
            })
        };
        // Another process may take ours for dead between the bind and the listen.
        let is_final = |outcome: &io::Result<_>| !matches!(outcome, Err(e) if e.kind() == io::ErrorKind::NotFound);
        let outcome = std::iter::repeat_with(attempt)
            .take(16)
            .find(is_final)
            .unwrap_or_else(attempt);
        outcome.map_err(|cause| {
            Error::io(
                format_args!("make a socket in {}", directory.path().display()),
                cause,
            )
        })
    }

    /// Listens again if somebody has removed the socket, or the whole directory. Returns whether
    /// it has, and so has a new descriptor.
    pub fn restore(&mut self) -> bool {
        if self.directory.entry(&self.name).exists() {
            return false;
        }
        let directory = self.directory.reopen().map(Arc::new);
        let Ok(new) = directory.and_then(|directory| Self::open_as(&directory, &self.name)) else {
            return false;
        };
        log!(
            info,
            socket = self.name,
            "listening again, as the socket was removed"
        );
        // The old one removes its name when dropped, which is the new one's name too.
        std::mem::replace(self, new).name.clear();
        true
    }

    /// Whether another live socket of a trusted user has a name that starts with `prefix`.
    pub fn has_duplicate(&self, prefix: &str) -> bool {
        let others = self.directory.list(prefix).into_iter();
        (others.filter(|name| *name != self.name))
            .any(|name| LocalSocket::is_live(&self.directory, &name))
    }

    pub fn accept(&self) -> io::Result<LocalSocket> {
        let socket = fork::descriptor(|| net::accept_with(&self.socket, FLAGS))?;
        Ok(LocalSocket(Arc::new(socket)))
    }
}

impl AsFd for LocalListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for LocalListener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.directory.entry(&self.name));
    }
}

/// What a connection has for us.
pub(crate) enum Input {
    Message(Vec<u8>, Vec<OwnedFd>),
    Nothing,
    HungUp,
}

/// It closes with its last clone.
#[derive(Clone)]
pub(crate) struct LocalSocket(Arc<OwnedFd>);

impl LocalSocket {
    /// Whether a trusted user listens under `name`.
    pub fn is_live(directory: &DiscoveryDir, name: &str) -> bool {
        match Self::dial_trusted(directory, name) {
            Ok(connection) => connection.is_some(),
            Err(cause) => cause.kind() != ErrorKind::Refused,
        }
    }

    /// Like [`LocalSocket::dial`], but an owner who is not trusted is `Refused`.
    pub fn dial_trusted(directory: &DiscoveryDir, name: &str) -> Result<Option<Self>> {
        let refused = |reason| Error::new(ErrorKind::Refused, reason);
        let connection = Self::dial(directory, name).map_err(|cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => refused(format!("it is another user's; {FIX}")),
            _ => Error::io("connect", cause),
        })?;
        let checked = connection
            .iter()
            .try_for_each(|each| directory.trusted.check(each));
        checked.map(|()| connection).map_err(refused)
    }

    /// Connects to `name`. If its owner is dead, removes it and returns `None`.
    pub fn dial(directory: &DiscoveryDir, name: &str) -> io::Result<Option<Self>> {
        let (socket, path) = (new_socket()?, directory.entry(name));
        match net::connect(&socket, &SocketAddrUnix::new(&path)?) {
            Ok(()) => return Ok(Some(Self(Arc::new(socket)))),
            Err(Errno::CONNREFUSED) => {
                // Any file refuses a connection, and `$VERBUS_DIR` may hold the user's own.
                let is_socket = |found: std::fs::Metadata| found.file_type().is_socket();
                let id = name
                    .rsplit('.')
                    .next()
                    .filter(|id| id.len() == 16 && u64::from_str_radix(id, 16).is_ok());
                if id.is_some() && std::fs::symlink_metadata(&path).is_ok_and(is_socket) {
                    let _ = std::fs::remove_file(&path);
                }
            }
            Err(Errno::NOENT) => {}
            Err(cause) => return Err(cause.into()),
        }
        Ok(None)
    }

    pub fn send(&self, message: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES_MAX))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(files));
        net::sendmsg(
            &self.0,
            &[IoSlice::new(message)],
            &mut ancillary,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }

    pub fn receive(&self) -> io::Result<Input> {
        fork::postponed(|| self.read())
    }

    fn read(&self) -> io::Result<Input> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES_MAX))];
        let (mut ancillary, mut bytes) =
            (RecvAncillaryBuffer::new(&mut space), [0; MESSAGE_LEN_MAX]);
        let received = match net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        ) {
            Err(Errno::AGAIN) => return Ok(Input::Nothing),
            // It hung up without reading ours. That is said once, ahead of its last words.
            Err(Errno::CONNRESET) => return self.read(),
            Ok(received) if received.bytes > 0 => received,
            _ => return Ok(Input::HungUp),
        };
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        let files = ancillary.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => Some(files),
            _ => None,
        });
        let files = (files.flatten()).inspect(|file| fork::withhold(file.as_raw_fd()));
        Ok(Input::Message(
            bytes[..received.bytes].to_vec(),
            files.collect(),
        ))
    }

    /// Has the peer see a hang-up, while we can still see its own.
    pub fn stop_sending(&self) {
        let _ = net::shutdown(&self.0, net::Shutdown::Write);
    }

    /// Whether the peer has hung up, whatever it has left unread.
    pub fn has_hung_up(&self) -> bool {
        let mut polled = [PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut polled, Some(&Timespec::default())).is_ok_and(|count| count > 0)
    }

    /// The peer's process id, if it is of our own user and visible in our namespace.
    pub fn peer_process_of_our_user(&self) -> Option<u32> {
        let peer = credentials(self);
        (peer.pid > 0 && peer.uid == rustix::process::geteuid().as_raw()).then_some(peer.pid as u32)
    }

    /// A label for people. The process id means nothing across namespaces.
    pub fn peer_label(&self) -> String {
        label(self.peer_process())
    }

    pub fn peer_process(&self) -> u32 {
        credentials(self).pid as u32
    }
}

/// Leaves a new socket to its user, or to a group. Others may write in the directory, so this
/// makes sure that the name is still our socket's and no link to something else.
fn restrict(path: &Path, group: Option<u32>) -> io::Result<()> {
    let flags = libc::O_PATH | libc::O_NOFOLLOW;
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    let found = file.metadata()?;
    if !found.file_type().is_socket() || found.nlink() > 1 {
        return Err(io::Error::other("somebody replaced it"));
    }
    let held = format!("/proc/self/fd/{}", file.as_raw_fd());
    group.map_or(Ok(()), |_| std::os::unix::fs::chown(&held, None, group))?;
    std::fs::set_permissions(
        &held,
        Permissions::from_mode(group.map_or(0o600, |_| 0o660)),
    )
}

pub(crate) fn label(process: u32) -> String {
    format!("pid {process}")
}

impl AsFd for LocalSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
