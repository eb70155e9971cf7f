//! The tile scheduler of a persistent CTA. One warp draws jobs, and sends each to the others through shared memory.

use heedful_ptx::instruction::{Global, Shared};
use heedful_ptx::pipeline::{Mailbox, Swap};
use heedful_ptx::{Kernel, Val, Var};

/// Lets the producer run ahead by several jobs where each is a single step.
const MAILBOX_SLOTS: u32 = 4;

/// The first word of the message that ends a CTA's work.
const NO_MORE_JOBS: i32 = -1;

/// The work on one tile. Beside the kernel's parameters it is a few words, which a [`JobQueue`] or a [`JobVar`] holds.
pub(crate) trait Job<'k>: Copy {
    /// What all the jobs of a kernel share.
    type Params: Copy;

    fn word_count(params: Self::Params) -> usize;

    /// The first is not negative.
    fn to_words(self) -> Vec<Val<'k, i32>>;

    fn from_words(params: Self::Params, words: &[Val<'k, i32>]) -> Self;
}

/// A variable that holds a job, so that the next job's steps can finish it.
pub(crate) struct JobVar<'k, J: Job<'k>> {
    params: J::Params,
    words: Vec<Var<'k, i32>>,
}

impl<'k, J: Job<'k>> JobVar<'k, J> {
    /// It holds no job until it is [`set`](Self::set).
    pub(crate) fn new(k: &'k Kernel, params: J::Params) -> Self {
        Self { params, words: (0..J::word_count(params)).map(|_| k.var(0)).collect() }
    }

    pub(crate) fn get(&self) -> J {
        J::from_words(self.params, &self.words.iter().map(|word| word.get()).collect::<Vec<_>>())
    }

    pub(crate) fn set(&self, job: J) {
        self.words.iter().zip(job.to_words()).for_each(|(word, value)| word.set(value));
    }
}

/// Like a [`JobVar`], in shared memory, for a warp that has no registers to keep a job in until it ends.
#[derive(Clone, Copy)]
pub(crate) struct ParkedJob<'k, J: Job<'k>> {
    params: J::Params,
    start: Val<'k, Shared>,
}

impl<'k, J: Job<'k>> ParkedJob<'k, J> {
    /// Reserves one for each of so many `warps`, and gives the first.
    pub(crate) fn reserve(k: &'k Kernel, params: J::Params, warps: u32) -> Self {
        Self { params, start: k.shared(warps * 4 * J::word_count(params) as u32, 4) }
    }

    pub(crate) fn nth(self, warp: Val<'k, i32>) -> Self {
        Self { start: self.start.offset(warp * (4 * J::word_count(self.params)) as i32), ..self }
    }

    /// The warp's lanes must have met since it last took one, and must meet before it takes this.
    pub(crate) fn put(&self, job: J) {
        let store = |(at, word): (i32, Val<'k, i32>)| self.start.offset(4 * at).store(word);
        self.start.kernel().one_lane(|| (0..).zip(job.to_words()).for_each(store));
    }

    pub(crate) fn get(&self) -> J {
        let words = (0..J::word_count(self.params) as i32).map(|at| self.start.offset(4 * at).load());
        J::from_words(self.params, &words.collect::<Vec<_>>())
    }
}

/// Where the leading warp gets the numbers of its jobs.
#[derive(Clone, Copy)]
pub(crate) enum JobSource<'k> {
    /// All from this counter or, if it is null, dealt round the CTAs.
    CounterIfGiven(Val<'k, Global>),
    /// All from this counter, so that every job before one that has started has started too.
    InOrder(Val<'k, Global>),
    /// Like `CounterIfGiven`, where both CTAs of a cluster take each job. The first draws it, and tells the second.
    InPairs(Val<'k, Global>, Swap<'k>),
}

/// How the leading warp tells the consumers, and the other warps that load, what to do next.
#[derive(Clone, Copy)]
pub(crate) struct JobQueue<'k, J: Job<'k>> {
    k: &'k Kernel,
    params: J::Params,
    mailbox: Mailbox<'k>,
}

impl<'k, J: Job<'k>> JobQueue<'k, J> {
    /// So many `warps` follow.
    pub(crate) fn new(k: &'k Kernel, params: J::Params, warps: u32) -> Self {
        Self { k, params, mailbox: Mailbox::new(k, MAILBOX_SLOTS, J::word_count(params), warps) }
    }

    /// Runs `body` on this CTA's numbers below `count`, with the means to announce a job.
    pub(crate) fn lead(self, source: JobSource<'k>, count: Val<'k, i32>, body: impl FnOnce(Val<'k, i32>, &dyn Fn(J))) {
        let (k, sender) = (self.k, self.mailbox.sender());
        let (first, takers, twin) = match source {
            JobSource::CounterIfGiven(_) | JobSource::InOrder(_) => (k.cta(), k.ctas(), None),
            JobSource::InPairs(_, swap) => (k.cta() >> 1, k.ctas() >> 1, Some(swap.end(k.value(0)))),
        };
        let index = k.var(first);
        let draw = |counter: Val<'k, Global>| {
            k.if_(k.lane().eq(0), || index.set(counter.fetch_add(1)));
        };
        // Even the first job is drawn: a CTA may start only when the others end, if another stream holds its
        // multiprocessor, and must then find nothing left.
        let advance = |dealt: Val<'k, i32>| {
            match source {
                JobSource::CounterIfGiven(counter) => {
                    index.set(dealt);
                    k.if_(counter.is_given().uniform(), || draw(counter));
                }
                JobSource::InOrder(counter) => draw(counter),
                JobSource::InPairs(counter, _) => {
                    index.set(dealt);
                    k.if_(counter.is_given().uniform(), || {
                        let draws = k.rank_in_cluster().eq(0);
                        k.if_(draws.uniform(), || draw(counter));
                        let twin = twin.as_ref().expect("it is a pair");
                        twin.invite();
                        let heard = twin.next().send(&[index.get(); 4]).receive::<i32>();
                        index.set(draws.select(index.get(), heard[0]));
                    });
                }
            }
            index.set(index.get().of_first_lane());
        };
        advance(first);
        k.while_(
            || index.get().lt(count).uniform(),
            || {
                body(index.get(), &|job| sender.send(&job.to_words()));
                // Drawn as late as the loads allow, so that the next job goes to the CTA that will be free first.
                advance(index.get() + takers);
            },
        );
        sender.send(&vec![k.value(NO_MORE_JOBS); self.mailbox.words()]);
    }

    /// For warps that find their jobs in their own way. Runs `body` once, with the means to announce a job, and then
    /// says that there are no more. Only the warp that `speaks` is heard.
    pub(crate) fn lead_with(self, speaks: Val<'k, bool>, body: impl FnOnce(&dyn Fn(J))) {
        let (k, sender) = (self.k, self.mailbox.sender());
        let send = |words: &[Val<'k, i32>]| _ = k.if_(speaks.uniform(), || sender.send(words));
        body(&|job| send(&job.to_words()));
        send(&vec![k.value(NO_MORE_JOBS); self.mailbox.words()]);
    }

    /// Runs `body` on each job that is announced.
    pub(crate) fn follow(self, body: impl FnOnce(J)) {
        let receiver = self.mailbox.receiver();
        let receive = || {
            // The assembler then knows the words to be uniform, and keeps loops and descriptors in uniform registers.
            let words: Vec<_> = receiver.receive().into_iter().map(|word| word.of_first_lane()).collect();
            (words[0].ne(NO_MORE_JOBS).uniform(), words)
        };
        self.k.while_let(receive, |words| body(J::from_words(self.params, &words)));
    }
}
