#!/bin/bash
# Writes brainbraid's job scripts and sends them to Slurm. It can be saved, edited and run once, with bash.
# `brainbraid status` knows the jobs by their names and logs, so keep those.
set -euo pipefail
mkdir -p{% for path in made %} {{ path | quote }}{% endfor %}

mkdir {{ folder | quote }}
cd {{ folder | quote }}
{% for job in jobs %}

cat > {{ job.name }}.sh <<'END_OF_SCRIPT'
#!/bin/bash
# {{ job.purpose }}
#SBATCH --job-name={{ job_name(folder, job.name) }}
{% for directive in job.directives(folder) %}
#SBATCH {{ directive }}
{% endfor %}
set -euo pipefail
{% if job.people %}
IFS=$'\t' read -ra people < <(sed -n "$((SLURM_ARRAY_TASK_ID + 1))p" {{ (folder / (job.name + ".tsv")) | quote }})
{% endif %}
{% for line in job.command %}
{% if not loop.first %}    {% endif %}{{ line }} \
{% endfor %}
    --nprocs "${SLURM_CPUS_PER_TASK:-1}" ${SLURM_MEM_PER_NODE:+--mem "${SLURM_MEM_PER_NODE}M"}
echo {{ finished }}
END_OF_SCRIPT
{% if job.people %}

cat > {{ job.name }}.tsv <<'END_OF_LIST'
{% for labels in job.people %}
{% for label in labels %}sub-{{ label }}{% if not loop.last %}	{% endif %}{% endfor %}

{% endfor %}
END_OF_LIST
{% endif %}
{% endfor %}

send() {
    local answer
    answer=$(sbatch --parsable "$@") || return
    echo "Sent ${*: -1} as job ${answer%%;*}." >&2
    echo "${answer%%;*}"
}
# Variables of the environment would override the scripts, and those of an allocation would reach the jobs.
unset SBATCH_WAIT SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU
{% for job in jobs %}
{{ job.variable }}=$(unset {{ job.overriding_variables(folder) | join(" ") }}
    send --job-name={{ job_name(folder, job.name) }}{% if job.dependency %} --dependency="{{ job.dependency }}"{% endif %} {{ job.name }}.sh)
{% endfor %}
{% if replaced %}

# The jobs above do what these earlier ones were waiting to do.
scancel --quiet --state=PENDING {{ replaced | join(" ") }} || true
{% endif %}
