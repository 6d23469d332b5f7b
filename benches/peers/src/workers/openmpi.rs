//! Open MPI: non-blocking sends and receives that are posted ahead, between two ranks. The
//! transport is the name of a BTL, `sm` or `tcp`, and `+copy` keeps it from using `process_vm_readv`.
//! Before it may come `own:` for one receive buffer, or `get:` or `put:` for a window.
//!
//! Only ranks of one job share memory, so the timer's process starts both through `mpirun`. The
//! runner's two processes then only pass on what it and the ranks say.

use std::ffi::{CStr, c_int, c_void};
use std::io::{copy, stdin, stdout};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Signal, set_parent_process_death_signal};
use verbus_harness::compare::{Buffers, Side, Transfer, Window, Worker};
use verbus_harness::{Inbox, Link, Result, Size};

const MPIRUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/conda/bin/mpirun");

/// As in the OSU benchmarks.
const DEPTH_MAX: usize = 64;

type Handle = *mut c_void;

/// Room for an `MPI_Status`.
type Status = [u64; 4];

// Open MPI's constant handles are the addresses of these. Any error ends the job.
unsafe extern "C" {
    static mut ompi_mpi_comm_world: u8;
    static mut ompi_mpi_byte: u8;
    static mut ompi_request_null: u8;
    static mut ompi_mpi_info_null: u8;
    safe fn MPI_Init(count: Option<&mut c_int>, arguments: Option<&mut c_void>) -> c_int;
    fn MPI_Comm_rank(world: *mut u8, rank: &mut c_int) -> c_int;
    fn MPI_Get_library_version(text: &mut [u8; 256], len: &mut c_int) -> c_int;
    fn MPI_Isend(
        bytes: *const u8,
        len: c_int,
        kind: *mut u8,
        to: c_int,
        tag: c_int,
        world: *mut u8,
        request: &mut Handle,
    ) -> c_int;
    fn MPI_Irecv(
        bytes: *mut u8,
        len: c_int,
        kind: *mut u8,
        from: c_int,
        tag: c_int,
        world: *mut u8,
        request: &mut Handle,
    ) -> c_int;
    fn MPI_Test(request: &mut Handle, has_ended: &mut c_int, status: &mut Status) -> c_int;
    fn MPI_Get_count(status: &Status, kind: *mut u8, len: &mut c_int) -> c_int;
    fn MPI_Iprobe(
        from: c_int,
        tag: c_int,
        world: *mut u8,
        has_any: &mut c_int,
        status: &mut Status,
    ) -> c_int;
    fn MPI_Win_create(
        start: *mut u8,
        len: isize,
        unit: c_int,
        info: *mut u8,
        world: *mut u8,
        window: &mut Handle,
    ) -> c_int;
    fn MPI_Win_lock_all(assertions: c_int, window: Handle) -> c_int;
    fn MPI_Win_flush(rank: c_int, window: Handle) -> c_int;
    fn MPI_Get(
        bytes: *mut u8,
        len: c_int,
        kind: *mut u8,
        rank: c_int,
        offset: isize,
        their_len: c_int,
        their_kind: *mut u8,
        window: Handle,
    ) -> c_int;
    fn MPI_Put(
        bytes: *mut u8,
        len: c_int,
        kind: *mut u8,
        rank: c_int,
        offset: isize,
        their_len: c_int,
        their_kind: *mut u8,
        window: Handle,
    ) -> c_int;
}

const WORLD: *mut u8 = &raw mut ompi_mpi_comm_world;
const BYTE: *mut u8 = &raw mut ompi_mpi_byte;
const NO_REQUEST: Handle = (&raw mut ompi_request_null).cast();

/// A buffer, which is MPI's until its request has ended.
struct Slot {
    bytes: Vec<u8>,
    request: Handle,
}

impl Slot {
    /// Drives MPI, and returns the request's status if it has ended.
    #[inline(always)]
    fn test(&mut self) -> Option<Status> {
        let (mut has_ended, mut status) = (0, Status::default());
        // SAFETY: the request is MPI's own, or its null one.
        unsafe { MPI_Test(&mut self.request, &mut has_ended, &mut status) };
        (has_ended != 0).then_some(status)
    }

    #[inline(always)]
    fn post_receive(&mut self, from: c_int) {
        let (bytes, len) = (self.bytes.as_mut_ptr(), self.bytes.len() as c_int);
        // SAFETY: see the type. No slot is ever freed.
        unsafe { MPI_Irecv(bytes, len, BYTE, from, 0, WORLD, &mut self.request) };
    }
}

/// Each kind of slot is used in turn, from the place beside it.
struct Mpi {
    other: c_int,
    sends: (Vec<Slot>, usize),
    receives: (Vec<Slot>, usize),
}

impl Link for Mpi {
    #[inline(always)]
    fn try_send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let (slots, next) = &mut self.sends;
        let slot = &mut slots[*next];
        if slot.test().is_none() {
            return false;
        }
        fill(&mut slot.bytes[..len]);
        // SAFETY: see `Slot`. The buffer has `len` bytes.
        unsafe {
            MPI_Isend(
                slot.bytes.as_ptr(),
                len as c_int,
                BYTE,
                self.other,
                0,
                WORLD,
                &mut slot.request,
            )
        };
        *next = (*next + 1) & (slots.len() - 1);
        true
    }

    #[inline(always)]
    fn poll(&mut self, _: usize, inbox: &mut Inbox<impl Size>) {
        let (slots, next) = &mut self.receives;
        let (slot, mut len) = (&mut slots[*next], 0);
        if let Some(status) = slot.test() {
            // SAFETY: the status is that of a receive.
            unsafe { MPI_Get_count(&status, BYTE, &mut len) };
            inbox.message(&slot.bytes[..len as usize]);
            slot.post_receive(self.other);
            *next = (*next + 1) & (slots.len() - 1);
        }
    }

    fn before_leaving(&mut self) {
        for slot in &mut self.sends.0 {
            while slot.test().is_none() {}
        }
    }
}

/// A window over both ranks' exposed buffers, with a passive target.
#[derive(Clone, Copy)]
struct MpiWindow {
    window: Handle,
    other: c_int,
    own: *mut u8,
}

impl MpiWindow {
    fn open(buffers: Buffers, other: c_int) -> Self {
        let (mut window, exposed) = (std::ptr::null_mut(), buffers.own().start);
        // SAFETY: MPI has started, and the buffers are never freed.
        unsafe {
            let info = &raw mut ompi_mpi_info_null;
            MPI_Win_create(buffers.start, exposed as isize, 1, info, WORLD, &mut window);
            MPI_Win_lock_all(0, window);
        }
        let own = buffers.start.wrapping_add(exposed);
        Self { window, other, own }
    }
}

impl Window for MpiWindow {
    fn transfer(&mut self, transfer: Transfer, offset: usize, len: usize) {
        let call = match transfer {
            Transfer::Get => MPI_Get,
            Transfer::Put => MPI_Put,
        };
        let (Self { window, other, own }, len) = (*self, len as c_int);
        // SAFETY: the harness stays within both ranks' buffers.
        unsafe {
            call(own, len, BYTE, other, offset as isize, len, BYTE, window);
            MPI_Win_flush(other, window);
        }
    }

    fn progress(&mut self) {
        // SAFETY: MPI has started.
        unsafe { MPI_Iprobe(self.other, 0, WORLD, &mut 0, &mut Status::default()) };
    }
}

/// A transport's shape, its BTL, and whether it has `+copy`.
fn parse(transport: &str) -> (&str, &str, bool) {
    let (shape, rest) = transport.split_once(':').unwrap_or(("", transport));
    let btl = rest.strip_suffix("+copy");
    (shape, btl.unwrap_or(rest), btl.is_some())
}

/// Takes the socket of its side in `folder` as its standard input and output.
fn run_rank(folder: &str) -> Result<()> {
    let (mut rank, mut text) = (0, [0; 256]);
    MPI_Init(None, None);
    // SAFETY: MPI has started, and the text has the room that it asks for.
    unsafe {
        MPI_Comm_rank(WORLD, &mut rank);
        MPI_Get_library_version(&mut text, &mut 0);
    }
    let side = [Side::Timer, Side::Echo][rank as usize];
    let socket = UnixStream::connect(format!("{folder}/{side:?}"))?;
    rustix::stdio::dup2_stdin(&socket)?;
    rustix::stdio::dup2_stdout(&socket)?;

    let worker = Worker::start()?;
    let (size, window) = (worker.setup.size, worker.setup.window);
    // As in "Open MPI v5.0.11, package: ...".
    let text = CStr::from_bytes_until_nul(&text)?.to_str()?;
    let version = text.split(['v', ',']).nth(1).unwrap_or(text);
    let shape = parse(&worker.setup.transport).0;
    if let Some(transfer) = Transfer::named(shape) {
        let buffers = Buffers::new(size);
        let window = MpiWindow::open(buffers, 1 - rank);
        worker.exchange("")?;
        return worker.serve_window(version, window, transfer, buffers);
    }
    let depth = (window / size).clamp(2, DEPTH_MAX).next_power_of_two();
    let slots = |depth| {
        let slot = |_| Slot {
            bytes: vec![1; size],
            request: NO_REQUEST,
        };
        (Vec::from_iter((0..depth).map(slot)), 0)
    };
    let mpi = Box::leak(Box::new(Mpi {
        other: 1 - rank,
        sends: slots(depth),
        receives: slots(if shape == "own" { 1 } else { depth }),
    }));
    mpi.receives
        .0
        .iter_mut()
        .for_each(|slot| slot.post_receive(mpi.other));
    worker.exchange("")?;
    worker.serve(version, mpi)
}

fn main() -> Result<()> {
    if let Some(folder) = std::env::args().nth(1) {
        return run_rank(&folder);
    }
    let setup = Worker::start()?.setup;
    let path = |side: Side| setup.folder.join(format!("{side:?}"));
    let listener = UnixListener::bind(path(setup.side))?;
    if setup.side == Side::Timer {
        while !path(Side::Echo).exists() {
            std::thread::yield_now();
        }
        let ((_, btl, copies), mut mpirun) = (parse(&setup.transport), Command::new(MPIRUN));
        mpirun
            .args("-n 2 --allow-run-as-root --oversubscribe --bind-to none".split(' '))
            .args([&std::env::current_exe()?, &setup.folder])
            .env("TMPDIR", &setup.folder)
            .env("OMPI_MCA_btl_sm_backing_directory", &setup.folder)
            .env("OMPI_MCA_btl", format!("self,{btl}"))
            .envs(copies.then_some(("OMPI_MCA_smsc", "^cma")))
            .env("OMPI_MCA_btl_tcp_if_include", "lo")
            .env("OMPI_MCA_osc", "rdma")
            .env("OMPI_MCA_pml", "ob1")
            .env("OMPI_MCA_mpi_yield_when_idle", "0")
            .stdin(Stdio::null())
            .stdout(std::io::stderr());
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { mpirun.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        mpirun.spawn()?;
    }
    let socket = listener.accept()?.0;
    copy(
        &mut (serde_json::to_string(&setup)? + "\n").as_bytes(),
        &mut &socket,
    )?;
    let mut commands = socket.try_clone()?;
    std::thread::spawn(move || copy(&mut stdin(), &mut commands));
    copy(&mut &socket, &mut stdout())?;
    Ok(())
}
